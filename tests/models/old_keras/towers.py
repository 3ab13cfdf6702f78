from keras.layers import Dense, Merge, TimeDistributedDense, LSTM
from keras.models import Sequential


def build():
    left = Sequential([TimeDistributedDense(3, input_dim=3, input_length=4), LSTM(2)])
    right = Sequential([LSTM(2, input_shape=(4, 3))])
    model = Sequential()
    model.add(Merge([right, left], mode="concat"))
    model.add(Dense(2))
    model.compile("sgd", "mse", metrics=["fmeasure"])
    return model
