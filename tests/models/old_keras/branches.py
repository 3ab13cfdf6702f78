from keras import backend as K
from keras import initializations
from keras.engine.topology import Layer
from keras.layers import *
from keras.models import Model

GAIN = 3


class Scale(Layer):
    def __init__(self, **kwargs):
        self.init = initializations.get("one")
        super(Scale, self).__init__(**kwargs)

    def build(self, input_shape):
        self.gamma = self.init((input_shape[-1],), name="{}_gamma".format(self.name))
        self.beta = K.zeros((input_shape[-1],), name="{}_beta".format(self.name))
        self.trainable_weights = [self.beta, self.gamma]

    def call(self, x, mask=None):
        return x * self.gamma + self.beta


class Shift(Layer):
    def build(self, input_shape):
        self.b = self.add_weight((input_shape[-1],), initializer="zero", name="{}_b".format(self.name))

    def call(self, x, mask=None):
        return x + self.b


def build():
    x = Input((6, 6, 2))
    one, two = Convolution2D(2, 3, 3, border_mode="same")(x), Convolution2D(2, 3, 3, border_mode="same")(x)
    joined = merge([two, one], mode="concat", concat_axis=3)
    flat = [Flatten()(each) for each in (one, two)]
    rows = Reshape((6, 12))(one)
    outputs = [merge([one, two, x], mode=mode) for mode in ("sum", "mul", "ave", "max")] + [
        merge(flat, mode="dot"),
        merge(flat, mode="cos", dot_axes=1),
        merge([rows, Reshape((6, 12))(two)], mode="dot", dot_axes=(2, 2)),
        merge([one, two], mode=lambda pair: pair[0] - GAIN * pair[1], output_shape=(6, 6, 2)),
        Shift()(Scale()(joined)),
        AtrousConvolution2D(2, 3, 3, atrous_rate=(2, 2), border_mode="same")(joined),
        AtrousConvolution1D(2, 2, atrous_rate=2)(rows),
        Deconvolution2D(3, 3, 3, (3, 11, 12, 3), subsample=(2, 2), border_mode="same")(joined),
        Deconvolution2D(3, 2, 2, output_shape=(3, 12, 12, 3), subsample=(2, 2), border_mode="same")(joined),
        ZeroPadding2D((1, 0, 0, 2))(one),
        MaxoutDense(2, nb_feature=3)(Highway(activation="relu")(Dense(4)(flat[0]))),
        Lambda(lambda x: K.abs(x[:, 1:]) / GAIN, output_shape=lambda shape: (shape[0], 71))(flat[1]),
    ]
    return Model(input=x, output=outputs)
