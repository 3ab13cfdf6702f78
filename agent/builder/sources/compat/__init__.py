"""Lets source that was written for TensorFlow 1, old Keras or Python 2 run unedited, and compute what it did then.

Three rules hold here.

The model's files get proxies, not the real modules. To them `tensorflow` is `tf.compat.v1` plus what TensorFlow 2
dropped, such as `tf.contrib`, while TensorFlow itself and the builder see no change. `libraries` puts the proxies
together, from `contrib`, `tensorflow0`, `keras_api` and `python`. Where a proxy cannot reach, as inside a Keras layer,
the real library is patched, and the patch is undone when the model has been built. The few changes that stay only
accept names and flags that would otherwise be errors.

Nothing is approximated. A replacement has the arithmetic and the variable names of the original, so that old
checkpoints restore and give their old answers. `keras_behaviours` and `theano` bring back the defaults and the
arithmetic of the Keras version that trained the model, and `python2` that of Python 2. A case that cannot be reproduced
is refused.

What is missing fails only when the network needs it. Training scripts import plotting and data libraries that no
device has, so those become `stubs`. A stub can be imported and configured, but raises as soon as it is given data or
asked for a value, so it can never change what the graph computes.
"""
