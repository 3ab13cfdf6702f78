"""Stand-ins for libraries that training code imports but that a network does not need, such as matplotlib."""

import re
from typing import Any, NoReturn, Self

# Set-up code may even call these. Any other missing module could be the model's own, so calling it is an error.
TRAINING_LIBRARIES = frozenset(
    """
    albumentations apex astropy bokeh boto3 bs4 caffe chainer clearml click colorama coloredlogs comet_ml
    cupy cv2 dask datasets dicom dill dlib docopt editdistance ffmpeg fire ftfy gdal gensim
    geopandas gflags glog graphviz gym gymnasium horovod hyperopt Image imageio imgaug imutils ipdb IPython ipywidgets
    jieba joblib keras_applications keras_contrib keras_preprocessing keras_tuner kerastuner librosa lightgbm lmdb
    loguru lxml matplotlib medpy memory_profiler mlflow moviepy mpi4py mpl_toolkits mxnet natsort neptune networkx
    nibabel nltk numba onnx openpyxl openslide optuna osgeo pandas PIL plotly prettytable progress progressbar pudb
    pyaudio pycocotools pydicom pydot pydub pygame pylab pyspark python_speech_features pytz rasterio ray regex
    sacred scipy seaborn sentencepiece shapely SimpleITK skimage sklearn skvideo sounddevice soundfile spacy
    statsmodels sympy tables tabulate tensorboard tensorboardX tensorflow_addons tensorflow_datasets
    tensorflow_estimator tensorflow_hub tensorflow_io tensorflow_model_optimization tensorflow_probability termcolor
    tflearn theano tifffile tkinter Tkinter torch torchvision tqdm transformers trimesh urllib2 visdom wandb wget
    xgboost xlrd yaml GPUtil pynvml setproctitle
    """.split()  # noqa: SIM905
)


_OWN = ("_stands_for", "_imported_as")
_HELPER_WORDS = re.compile(
    r"(^|_)(agent|base|block|cfg|common|config|constant|data|dataset|helper|input|layer|lib|loss|losse|model|module|my"
    r"|net|network|op|param|preprocess|preprocessing|setting|tool|util|utilitie)s?\d*(_|$)",
    re.IGNORECASE,
)


def is_helper_name(name: str) -> bool:
    """Whether a missing module is surely the model's own, and so an error even where the network does not use it."""
    return bool(_HELPER_WORDS.search(name))


class MissingModule(ModuleNotFoundError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"the module {name!r} is missing. If it is a helper of the model's, copy {name.replace('.', '/')}.py into "
            "the model folder; if the network does not need it, drop the import",
            name=name,
        )


class MissingLibrary(ImportError):
    """The network itself needs something for which there is only a stand-in."""


class Stub:
    """Can be named, called and subclassed, as set-up code does, but gives no value and takes no data."""

    # Every misuse, since TensorFlow or the model may swallow the error.
    misuses: list[ImportError] = []  # noqa: RUF012
    # Scripts print it.
    __version__ = "0.0.0"

    def __init__(self, name: str) -> None:
        self._stands_for = name

    def _another(self, suffix: str = "") -> Self:
        # Never this one again, or what is set on one result would show on every other.
        other = object.__new__(type(self))
        vars(other).update({key: value for key, value in vars(self).items() if key in _OWN})
        other._stands_for += suffix
        return other

    def __getattr__(self, name: str) -> "Stub":
        if name.startswith("__") or name in (*_OWN, "_tf_decorator", "_type_spec"):
            raise AttributeError(name)
        return self._another(f".{name}")

    def __call__(self, *arguments: Any, **keywords: Any) -> "Stub":
        if any(map(_holds_data, (*arguments, *keywords.values()))):
            self._refuse()
        return self._another()

    def __getitem__(self, key: object) -> "Stub":
        return self._another()

    def __eq__(self, other: object) -> bool:
        # `if config["activation"] == "relu"` must not quietly take the other branch.
        if isinstance(other, str | int | float):
            self._refuse()
        return self is other

    __hash__ = object.__hash__

    def __setitem__(self, key: object, value: object) -> None:
        """As in `plt.rcParams["font.size"] = 9`."""

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (type("Unavailable", (), {"__new__": self._refuse}),)

    def __repr__(self) -> str:
        return f"<stand-in for {self._stands_for}>"

    def _error(self) -> ImportError:
        return MissingLibrary(
            f"the network uses {self._stands_for}, which devices do not have. "
            "Build the network with TensorFlow, Keras, slim and numpy alone"
        )

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        error = self._error()
        self.misuses.append(error)
        raise error

    __bool__ = __iter__ = __len__ = __int__ = __index__ = __float__ = __array__ = __fspath__ = _refuse
    __contains__ = __enter__ = __exit__ = __tf_tensor__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __floordiv__ = __rfloordiv__ = __matmul__ = __rmatmul__ = __pow__ = __rpow__ = _refuse


class UnknownModule(Stub):
    """For a missing module that may be a library or a helper. It can be imported from and subclassed, but no more."""

    def __init__(self, name: str, module: str) -> None:
        super().__init__(name)
        self._imported_as = module

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        self._refuse()

    def _error(self) -> ImportError:
        return MissingModule(self._imported_as)


def _holds_data(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_data, value))
    if isinstance(value, dict):
        return any(map(_holds_data, value.values()))
    return not isinstance(value, Stub | type) and hasattr(value, "shape")
