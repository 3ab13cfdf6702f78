from keras.layers import GRU, LSTM, Bidirectional, CuDNNGRU, CuDNNLSTM, Input
from keras.models import Model


def network(lstm, gru):
    x = Input((4, 3))
    steps, output, memory = lstm(5, return_sequences=True, return_state=True)(x)
    both = Bidirectional(gru(2, return_sequences=True))(steps)
    again = lstm(5, go_backwards=True)(both, initial_state=[output, memory])
    return Model(x, [both, again, Bidirectional(lstm(2))(x), gru(3)(x)])


def on_gpu():
    return network(CuDNNLSTM, CuDNNGRU)


def build():
    """Without a GPU, the answers come from the plain layers, and Keras converts their weights for the file."""
    lstm = lambda *arguments, **keywords: LSTM(*arguments, recurrent_activation="sigmoid", **keywords)
    gru = lambda *arguments, **keywords: GRU(*arguments, recurrent_activation="sigmoid", reset_after=True, **keywords)
    return network(lstm, gru)


def as_saved(plain):
    from keras.backend import repeat
    from keras.engine.saving import preprocess_weights_for_loading

    def not_run(layer, inputs, states):
        return repeat(states[0], 4) if layer.return_sequences else states[0] + 0, list(states)

    CuDNNLSTM._process_batch = CuDNNGRU._process_batch = not_run
    model = on_gpu()
    for layer, source in zip(model.layers, plain.layers):
        layer.set_weights(preprocess_weights_for_loading(layer, source.get_weights()))
    return model
