from keras.layers import Dense, Input, Lambda, merge
from keras.models import Model


def pair(x, names):
    return Model(x, merge([Dense(3, name=name)(x) for name in names], mode="concat"))


def build():
    print "Keras 1.0.6 saved parallel layers in the order of their names."
    x = Input((3,))
    inner = pair(Input((6,)), ["late", "early"])
    half = Lambda(lambda x: x[:, :9 / 2], output_shape=(4,))
    return Model(x, half(inner(pair(x, ["right", "left"]).output)))
