"""Where the executable starts. It makes the frozen interpreter behave as an installed one does."""

import importlib
import os
import site
import sys

# OpenSSL looks where the machine that made the bundle keeps them, and distributions differ.
_AUTHORITIES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem")

# On Windows any user could make these paths.
if sys.platform == "linux":
    for _file in filter(os.path.exists, _AUTHORITIES):
        os.environ.setdefault("SSL_CERT_FILE", _file)
    # Modules are read from the executable as they are imported, and an upgrade puts another in its place.
    if os.path.exists("/proc/self/exe") and os.path.samefile("/proc/self/exe", sys.executable):  # noqa: PTH110, PTH121
        importlib.import_module("pyimod02_importers").pyz_archive._filename = "/proc/self/exe"
# Training scripts call `exit`.
site.setquit()
site.sethelper()
# By name, since it is laid in after freezing.
importlib.import_module("agent.cli.main").main()
