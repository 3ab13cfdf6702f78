"""Stand-ins for libraries that training code imports but that a network does not need, such as matplotlib."""

from typing import Any, NoReturn

# Only these get a stand-in. Any other missing module is taken for one of the model's own, which is an error.
TRAINING_LIBRARIES = frozenset(
    """
    albumentations apex astropy bokeh boto3 bs4 caffe chainer clearml click colorama coloredlogs comet_ml cPickle
    cStringIO cupy cv2 dask datasets dicom dill dlib docopt easydict editdistance ffmpeg fire ftfy gdal gensim
    geopandas gflags glog graphviz gym gymnasium horovod hyperopt Image imageio imgaug imutils ipdb IPython ipywidgets
    jieba joblib keras_applications keras_contrib keras_preprocessing keras_tuner kerastuner librosa lightgbm lmdb
    loguru lxml matplotlib medpy memory_profiler mlflow moviepy mpi4py mpl_toolkits mxnet natsort neptune networkx
    nibabel nltk numba onnx openpyxl openslide optuna osgeo pandas PIL plotly prettytable progress progressbar pudb
    pyaudio pycocotools pydicom pydot pydub pygame pylab pyspark python_speech_features pytz Queue rasterio ray regex
    sacred scipy seaborn sentencepiece shapely SimpleITK skimage sklearn skvideo sounddevice soundfile spacy
    statsmodels StringIO sympy tables tabulate tensorboard tensorboardX tensorflow_addons tensorflow_datasets
    tensorflow_estimator tensorflow_hub tensorflow_io tensorflow_model_optimization tensorflow_probability termcolor
    tflearn theano tifffile tkinter Tkinter torch torchvision tqdm transformers trimesh urllib2 visdom wandb wget
    xgboost xlrd yaml
    """.split()  # noqa: SIM905
)


class MissingLibrary(ImportError):
    """The network itself needs something for which there is only a stand-in."""


class StandIn:
    """Can be named, called and subclassed, as set-up code does, but gives no value and takes no data."""

    # Every misuse, since TensorFlow or the model may swallow the error.
    misuses: list[MissingLibrary] = []  # noqa: RUF012

    def __init__(self, name: str) -> None:
        self._stands_for = name

    def __getattr__(self, name: str) -> "StandIn":
        if name.startswith("__") or name in ("_stands_for", "_tf_decorator", "_type_spec"):
            raise AttributeError(name)
        return StandIn(f"{self._stands_for}.{name}")

    def __call__(self, *arguments: Any, **keywords: Any) -> "StandIn":
        if any(map(_holds_data, (*arguments, *keywords.values()))):
            self._refuse()
        return self

    def __getitem__(self, key: object) -> "StandIn":
        return self

    def __setitem__(self, key: object, value: object) -> None:
        """As in `plt.rcParams["font.size"] = 9`."""

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (type("Unavailable", (), {"__new__": self._refuse}),)

    def __repr__(self) -> str:
        return f"<stand-in for {self._stands_for}>"

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        error = MissingLibrary(
            f"the network uses {self._stands_for}, which devices do not have. "
            "Build the network with TensorFlow, Keras, slim and numpy alone"
        )
        self.misuses.append(error.with_traceback(None))
        raise error

    __bool__ = __iter__ = __len__ = __int__ = __index__ = __float__ = __array__ = __fspath__ = _refuse
    __contains__ = __enter__ = __exit__ = __tf_tensor__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __floordiv__ = __rfloordiv__ = __matmul__ = __rmatmul__ = __pow__ = __rpow__ = _refuse


def _holds_data(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_data, value))
    return not isinstance(value, StandIn | type) and hasattr(value, "shape")
