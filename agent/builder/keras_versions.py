"""What the same source or configuration computed in earlier versions of Keras.

A `KerasVersion` is a library that may have saved a model's weights. A `Behaviour` is one thing that some versions
computed differently from the installed Keras. An `Emulation` builds the model as one version would have.

Code asks an emulation about a behaviour only where the answer changes what this model computes: not for a layer whose
argument was given, nor for a 1x1 kernel that would be flipped. Two versions that agree on every behaviour that was
asked about therefore build the same model, and there is no need to know which of them it was.

`sources.keras.detection` lists the versions that are possible, `sources.keras.selection` chooses among them, and
`sources.compat.keras_behaviours` patches the installed Keras to match.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

Version = tuple[int, ...]

# From 2.4 on, Keras 2 was tf.keras by another name. This also stands for the tf.keras of any earlier TensorFlow.
TF_KERAS = (2, 4)
KERAS_3 = (3,)
# Its tf.keras is the first that means all that today's Keras 2 means.
RECENT_TENSORFLOW = (2, 2)


@dataclass(frozen=True)
class KerasVersion:
    keras: Version = KERAS_3
    tensorflow: Version = RECENT_TENSORFLOW
    backend: str = "tensorflow"

    @property
    def standalone(self) -> bool:
        """It is the Keras that ran on several backends, whose defaults do not depend on TensorFlow's version."""
        return self.keras < TF_KERAS

    def before(self, keras: Version, tensorflow: Version) -> bool:
        """For a change that standalone Keras and tf.keras each made in a version of its own."""
        return self.keras < keras if self.standalone else self.tensorflow < tensorflow

    def __str__(self) -> str:
        if self.keras == TF_KERAS and self.tensorflow < RECENT_TENSORFLOW:
            return f"TensorFlow {dotted(self.tensorflow)}"
        if self.backend == "theano":
            return f"Keras {dotted(self.keras)} on Theano"
        return f"Keras {dotted(self.keras)}"


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


@dataclass(frozen=True)
class Behaviour:
    # How messages name it.
    phrase: str
    held_by: Callable[[KerasVersion], bool]


def _theano(version: KerasVersion) -> bool:
    return version.backend == "theano"


HARD_GATES = Behaviour("recurrent_activation is hard_sigmoid by default", lambda v: v.before((2, 3), (2,)))
RESET_BEFORE = Behaviour("GRU has reset_after=False by default", lambda v: v.before(TF_KERAS, (2,)))
V1_RECURRENT = Behaviour("tf.compat.v1.keras has TensorFlow 1's recurrent defaults", lambda v: True)
REPEATED_STEPS = Behaviour("Bidirectional repeats its output at masked steps", lambda v: v.before(TF_KERAS, (1, 13)))
CORNER_BILINEAR = Behaviour("bilinear upsampling has no half-pixel centres", lambda v: v.before(TF_KERAS, (1, 15)))
CORNER_RESIZE = Behaviour("tf.image.resize has no half-pixel centres", lambda v: v.tensorflow < (2,))
MATMUL_BATCH_DOT = Behaviour(
    "batch_dot takes all leading axes for the batch", lambda v: v.before((2, 2, 5), (2,)) and not _theano(v)
)
KERNEL_SIZES = Behaviour("the numbers after a convolution's filters are its kernel's sizes", lambda v: v.standalone)
PLAIN_FLATTEN = Behaviour("Flatten leaves channels first", lambda v: v.keras < (2, 2))
EPSILON_1E_5 = Behaviour("BatchNormalization's epsilon is 1e-5 by default", lambda v: (1, 0, 8) <= v.keras < (1, 2))
EPSILON_1E_6 = Behaviour("BatchNormalization's epsilon is 1e-6 by default", lambda v: v.keras < (1, 0, 8))
DEVIATIONS = Behaviour("BatchNormalization keeps deviations, not variances", lambda v: v.keras < (1, 0, 6))
EVEN_MOBILENET = Behaviour(
    "MobileNet pads all four sides", lambda v: v.before((2, 2, 1), (1, 11)) and not v.before((2, 1, 5), (1, 8))
)
FLIPPED_KERNELS = Behaviour("convolutions flip their kernels", _theano)
THEANO_PADDING = Behaviour('padding="same" pads as Theano did', _theano)
AVERAGED_PADDING = Behaviour(
    "average pooling counts its padding", lambda v: _theano(v) and (2, 0, 4) <= v.keras < (2, 1, 5)
)
# These two arise only where Keras 3 builds the model.
STEEP_HARD_SIGMOID = Behaviour("hard_sigmoid has the slope 0.2", lambda v: v.keras < KERAS_3)
HARD_CONVOLUTIONAL_GATES = Behaviour("ConvLSTM's gates are hard_sigmoid by default", lambda v: v.keras < KERAS_3)


@dataclass
class Emulation:
    version: KerasVersion = field(default_factory=KerasVersion)
    # What a saved configuration shows outright, whoever wrote it.
    shown: Mapping[Behaviour, bool] = field(default_factory=dict)
    # The trainer's default data format, which was set in a file in the trainer's home folder.
    channels_first: bool = False
    # One of the possible versions ran on Theano.
    maybe_theano: bool = False
    asked: list[Behaviour] = field(default_factory=list)

    def holds(self, behaviour: Behaviour) -> bool:
        return self.shown.get(behaviour, behaviour.held_by(self.version))

    def has(self, behaviour: Behaviour) -> bool:
        """Ask only where the answer changes what the model computes."""
        if behaviour not in self.asked:
            self.asked.append(behaviour)
        return self.holds(behaviour)

    def differences(self, other: "Emulation") -> list[Behaviour]:
        """The behaviours by which `other` would have built a different model."""
        return [behaviour for behaviour in self.asked if self.holds(behaviour) != other.holds(behaviour)]

    def old_behaviours(self) -> list[str]:
        phrases = [behaviour.phrase for behaviour in self.asked if self.holds(behaviour)]
        if self.channels_first:
            phrases.append("channels come first by default")
        return phrases
