"""Where the executable starts. It makes the frozen interpreter behave as an installed one does."""

import importlib
import os
import site

# OpenSSL looks where the machine that made the bundle keeps them, and distributions differ.
_AUTHORITIES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem")

for _file in filter(os.path.exists, _AUTHORITIES):
    os.environ.setdefault("SSL_CERT_FILE", _file)
# Training scripts call `exit`.
site.setquit()
site.sethelper()
# By name, since it is laid in after freezing.
importlib.import_module("agent.cli.main").main()
