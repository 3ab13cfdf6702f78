"""Small repositories of our own, in the styles of 2016 to 2020. None has samples, and none has its data set."""

import tomllib
from dataclasses import dataclass, field

from tests.builder.rig import write


@dataclass
class Repository:
    files: dict
    # Builds the network as training did, and saves it: see `making`.
    training: str
    inputs: list
    outputs: list
    # Text that the scaffolded file has.
    has: list = field(default_factory=list)

    def assert_scaffolds(self, rig, place):
        folder = write(place / "repository", self.files)
        rig.python(folder, f"from tests.builder.scaffold.making import train; train({self.training!r})")
        text = rig.scaffold(folder)
        print(text, end="\n\n\n")
        written = tomllib.loads(text)
        assert "needs mending" not in text
        assert (list(written["inputs"]), list(written["outputs"])) == (self.inputs, self.outputs)
        assert [each for each in self.has if each not in text] == []
        write(folder, {"model.toml": text})
        rig.python(place, "from tests.builder.scaffold.making import *; assert_answers(Path('repository'))")


TEXT_CNN = """
import tensorflow as tf

class TextCNN(object):
    def __init__(self, sequence_length, num_classes, vocab_size, embedding_size, filter_sizes, num_filters, l2=0.0):
        self.input_x = tf.placeholder(tf.int32, [None, sequence_length], name="input_x")
        self.input_y = tf.placeholder(tf.float32, [None, num_classes], name="input_y")
        self.dropout_keep_prob = tf.placeholder(tf.float32, name="dropout_keep_prob")
        with tf.name_scope("embedding"):
            table = tf.Variable(tf.random_uniform([vocab_size, embedding_size]), name="W")
            words = tf.expand_dims(tf.nn.embedding_lookup(table, self.input_x), -1)
        pooled = []
        for size in filter_sizes:
            with tf.name_scope("conv-%s" % size):
                W = tf.Variable(tf.truncated_normal([size, embedding_size, 1, num_filters]), name="W")
                pooled.append(tf.reduce_max(tf.nn.relu(tf.nn.conv2d(words, W, [1, 1, 1, 1], "VALID")), [1, 2]))
        dropped = tf.nn.dropout(tf.concat(pooled, 1), self.dropout_keep_prob)
        with tf.name_scope("output"):
            W = tf.get_variable("W", [num_filters * len(filter_sizes), num_classes])
            self.scores = tf.nn.xw_plus_b(dropped, W, tf.Variable(tf.zeros([num_classes]), name="b"), name="scores")
            self.predictions = tf.argmax(self.scores, 1, name="predictions")
        with tf.name_scope("loss"):
            losses = tf.nn.softmax_cross_entropy_with_logits(logits=self.scores, labels=self.input_y)
            self.loss = tf.reduce_mean(losses) + l2 * tf.nn.l2_loss(W)
        right = tf.equal(self.predictions, tf.argmax(self.input_y, 1))
        self.accuracy = tf.reduce_mean(tf.cast(right, "float"), name="accuracy")
"""
TEXT_TRAIN = """
import tensorflow as tf
import corpus
from text_cnn import TextCNN
tf.flags.DEFINE_integer("embedding_dim", 8, "")
tf.flags.DEFINE_string("filter_sizes", "2,3", "")
tf.flags.DEFINE_integer("num_filters", 128, "")
FLAGS = tf.flags.FLAGS
x, y, vocabulary = corpus.load("data/reviews.txt")
cnn = TextCNN(sequence_length=9, num_classes=y.shape[1], vocab_size=len(vocabulary), embedding_size=FLAGS.embedding_dim,
              filter_sizes=list(map(int, FLAGS.filter_sizes.split(","))), num_filters=FLAGS.num_filters)
step = tf.train.AdamOptimizer().minimize(cnn.loss)
with tf.Session() as sess:
    for batch in corpus.batches(x, y):
        sess.run(step, batch)
"""
TEXT_SAVE = """
from text_cnn import TextCNN
cnn = TextCNN(9, 3, 57, 8, [2, 3], 6)
tf.train.AdamOptimizer().minimize(cnn.loss)
save([cnn.input_x], [cnn.scores, cnn.predictions], {cnn.dropout_keep_prob: 1}, path="runs/model-200", meta=%s)
"""

GAN = """
def generator(x):
    with tf.variable_scope("generator"):
        return tf.tanh(tf.layers.conv2d(tf.layers.conv2d(x, 4, 3, padding="same"), 3, 3, padding="same"))
def discriminator(x, y, reuse):
    with tf.variable_scope("discriminator", reuse=reuse):
        return tf.sigmoid(tf.layers.conv2d(tf.layers.conv2d(tf.concat([x, y], 3), 4, 3), 1, 3))
sketch = tf.placeholder(tf.float32, [None, 8, 8, 1], name="sketch")
photo = tf.placeholder(tf.float32, [None, 8, 8, 3], name="photo")
fake = generator(sketch)
real_score, fake_score = discriminator(sketch, photo, False), discriminator(sketch, fake, True)
tf.train.AdamOptimizer().minimize(tf.reduce_mean(-tf.log(real_score + 1e-9) - tf.log(1 - fake_score + 1e-9)))
tf.train.MomentumOptimizer(1, 1).minimize(tf.reduce_mean(-tf.log(fake_score)) + tf.reduce_mean(tf.abs(photo - fake)))
save([sketch], [fake], meta=True)
"""

REPOSITORIES = {
    "class with its own placeholders": Repository(
        {"text_cnn.py": TEXT_CNN, "train.py": TEXT_TRAIN},
        TEXT_SAVE % False,
        ["input_x"],
        ["scores", "predictions"],
        ['entry = "text_cnn:TextCNN"', "vocab_size = 57", "num_filters = 6"],
    ),
    "the same with its training graph": Repository(
        {"text_cnn.py": TEXT_CNN, "train.py": TEXT_TRAIN}, TEXT_SAVE % True, ["input_x"], ["scores", "predictions"]
    ),
    "graph built at import": Repository(
        {
            "model.py": """
            import tensorflow as tf
            x = tf.placeholder(tf.float32, [None, 6, 10, 3])
            y_ = tf.placeholder(tf.float32, [None, 1])
            dropout = tf.placeholder(tf.float32)
            h = tf.nn.relu(tf.nn.conv2d(x, tf.Variable(tf.zeros([3, 3, 3, 2])), [1, 1, 1, 1], "VALID"))
            h = tf.nn.dropout(tf.reshape(h, [-1, 64]), dropout)
            y = tf.multiply(tf.atan(tf.matmul(h, tf.Variable(tf.zeros([64, 1])))), 2)
            """,
            "run.py": "import cv2, model\nwhile True:\n    sess.run(model.y, {model.x: cv2.imread('a.png') / 255.0})",
        },
        "import model; save([model.x], [model.y], {model.dropout: 1})",
        ["x"],
        ["y"],
        ['entry = "model:"', "range = [0, 1]"],
    ),
    "function in a scope, with sizes only in the checkpoint": Repository(
        {
            "nets/__init__.py": "",
            "nets/small.py": """
            import tensorflow as tf
            slim = tf.contrib.slim
            def other_net(images, num_classes):
                return slim.fully_connected(slim.flatten(images), num_classes, scope="fc")
            def lenet(images, num_classes=10, is_training=True, dropout=0.5):
                net = slim.max_pool2d(slim.conv2d(images / 127.5 - 1, 4, 3, scope="conv1"), 2)
                net = slim.dropout(slim.flatten(net), dropout, is_training=is_training)
                logits = slim.fully_connected(net, num_classes, activation_fn=None, scope="fc")
                return logits, {"features": net}
            """,
        },
        """
        from nets.small import lenet
        x = tf.placeholder(tf.float32, [None, 28, 28, 1])
        with tf.variable_scope("tower"):
            save([x], [lenet(x, 7, False)[0]], top=255)
        """,
        ["images"],
        ["logits"],
        ['scope = "tower"', "range = [0, 255]", "num_classes = 7"],
    ),
    "class with a session and parsed options": Repository(
        {
            "model.py": """
            import tensorflow as tf
            class Tagger:
                def __init__(self, sess, args):
                    self.sess, self.args = sess, args
                    self.build_model()
                def build_model(self):
                    self.windows = tf.placeholder(tf.float32, [None, self.args.steps, self.args.channels])
                    self.truth = tf.placeholder(tf.int32, [None])
                    cells = [tf.contrib.rnn.GRUCell(self.args.hidden) for _ in range(self.args.num_layers)]
                    states, _ = tf.nn.dynamic_rnn(tf.contrib.rnn.MultiRNNCell(cells), self.windows, dtype=tf.float32)
                    self.logits = tf.layers.dense(states[:, -1], self.args.classes)
                    self.probs = tf.nn.softmax(self.logits)
                    self.loss = tf.losses.sparse_softmax_cross_entropy(self.truth, self.logits)
                def train(self):
                    for _ in range(self.args.epochs):
                        self.sess.run(self.loss)
            """,
            "main.py": """
            import argparse
            from model import Tagger
            parser = argparse.ArgumentParser()
            parser.add_argument("--data", required=True)
            parser.add_argument("--steps", type=int, default=7)
            parser.add_argument("--channels", type=int, default=3)
            parser.add_argument("--hidden", type=int, default=32)
            parser.add_argument("--num-layers", type=int, default=1)
            args = parser.parse_args()
            args.classes = len(open(args.data).readlines())
            Tagger(None, args).train()
            """,
        },
        """
        from argparse import Namespace
        from model import Tagger
        net = Tagger(None, Namespace(steps=7, channels=3, hidden=5, num_layers=2, classes=4))
        save([net.windows], [net.probs])
        """,
        ["windows"],
        ["probs"],
    ),
    "function that returns its loss first": Repository(
        {
            "net.py": """
            import tensorflow as tf
            def build(features, labels, keep_prob):
                hidden = tf.nn.dropout(tf.layers.dense(features, 6, tf.nn.relu), keep_prob)
                age, gender = tf.layers.dense(hidden, 4), tf.layers.dense(hidden, 2)
                loss = tf.losses.sparse_softmax_cross_entropy(labels, age)
                return loss, age, gender
            """
        },
        """
        from net import build
        x = tf.placeholder(tf.float32, [None, 11])
        save([x], build(x, [0], 1.0)[1:])
        """,
        ["features"],
        ["age", "gender"],
    ),
    "picture to picture, with a discriminator": Repository({}, GAN, ["sketch"], ["generator"]),
    "autoencoder with dropout written in": Repository(
        {},
        """
        x = tf.placeholder("float", [None, 9], name="readings")
        keep = tf.constant(0.8)
        rebuilt = tf.nn.sigmoid(tf.layers.dense(tf.nn.dropout(tf.layers.dense(x, 3), keep), 9))
        tf.train.RMSPropOptimizer(0.1).minimize(tf.reduce_mean(tf.pow(x - rebuilt, 2)))
        save([x], [rebuilt], {keep: 1}, meta=True)
        """,
        ["readings"],
        ["Sigmoid"],
    ),
    "residual over a second input": Repository(
        {},
        """
        x, blurred, y = (tf.placeholder(tf.float32, [None, None, None, 1], name=n) for n in ("x", "x2", "y"))
        training = tf.placeholder(tf.bool)
        h = tf.layers.batch_normalization(tf.layers.conv2d(x, 3, 3, padding="same"), training=training)
        sharp = tf.add(tf.layers.conv2d(h, 1, 1), blurred, name="output")
        tf.summary.image("shown", tf.clip_by_value(sharp, 0, 1))
        tf.train.AdamOptimizer().minimize(tf.reduce_mean(tf.square(sharp - y)))
        save([x, blurred], [sharp], {training: False}, meta=True)
        """,
        ["x", "x2"],
        ["output"],
    ),
    "queue, and a second copy for validation": Repository(
        {},
        """
        def net(x, training, reuse):
            with tf.variable_scope("net", reuse=reuse):
                h = tf.layers.batch_normalization(tf.layers.conv2d(x - 120.0, 2, 3), training=training)
                return tf.layers.dense(tf.reduce_mean(h, [1, 2]), 3, name="logits")
        images, labels = tf.train.batch([tf.zeros([8, 8, 3]), tf.constant(0)], 4)
        tf.train.AdamOptimizer().minimize(tf.losses.sparse_softmax_cross_entropy(labels, net(images, True, False)))
        x, y = tf.placeholder(tf.float32, [None, 8, 8, 3], name="pictures"), tf.placeholder(tf.int32, [None])
        logits = net(x, False, True)
        tf.nn.in_top_k(logits, y, 1)
        save([x], [logits], meta=True, top=255)
        """,
        ["pictures"],
        ["logits"],
        ["range = [0, 255]"],
    ),
    "Keras function among others": Repository(
        {
            "models.py": """
            from keras import layers, models
            def block(x, filters):
                return layers.MaxPool2D()(layers.Conv2D(filters, 3, padding="same")(x))
            def big_cnn(input_shape, num_classes):
                x = picture = layers.Input(input_shape)
                x = layers.Flatten()(block(block(block(x, 8), 8), 8))
                return models.Model(picture, layers.Dense(num_classes)(x))
            def small_cnn(input_shape, num_classes):
                picture = layers.Input(input_shape, name="face")
                x = layers.Flatten()(block(layers.Lambda(lambda x: x / 255.0)(picture), 4))
                mood = layers.Dense(num_classes, activation="softmax", name="mood")(x)
                return models.Model(picture, [mood, layers.Dense(1, name="age")(x)])
            """
        },
        "from models import small_cnn; save_keras(small_cnn((48, 48, 1), 7), top=255)",
        ["face"],
        ["mood", "age"],
        ["range = [0, 255]", "input_shape = [48, 48, 1]"],
    ),
    "Keras file that rescales": Repository(
        {"train.py": "flow = ImageDataGenerator(rescale=1. / 255) if False else None"},
        """
        L = tf.keras.layers
        layers = [L.Input((8, 8, 3), name="photo"), L.Rescaling(1 / 255), L.Conv2D(2, 3), L.Flatten(name="embedding")]
        save_keras(tf.keras.Sequential(layers), "model.h5", whole=True, top=255)
        """,
        ["photo"],
        ["embedding"],
        ["range = [0, 255]"],
    ),
    "Keras subclass and an object checkpoint": Repository(
        {
            "net.py": """
            import tensorflow as tf
            class Net(tf.keras.Model):
                def __init__(self, units, classes=10):
                    super().__init__()
                    self.hidden, self.head = tf.keras.layers.Dense(units, "relu"), tf.keras.layers.Dense(classes)
                def call(self, rows, training=False):
                    return self.head(self.hidden(rows))
            """
        },
        "from net import Net; save_keras(Net(9, 4), 'ckpt', inputs=[tf.TensorSpec([None, 6])])",
        ["rows"],
        ["output"],
    ),
}
