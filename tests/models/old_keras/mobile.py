from keras.applications.mobilenet import MobileNet
from keras.models import Model


def build():
    whole = MobileNet((32, 32, 3), alpha=0.25, include_top=False, weights=None)
    return Model(whole.input, whole.get_layer("conv_dw_2").output)
