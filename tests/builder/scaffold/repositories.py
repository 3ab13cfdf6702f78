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
        print(text)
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
    "inference that takes a batch size from flags": Repository(
        {
            "cifar.py": """
            import tensorflow as tf
            import cifar_input
            FLAGS = tf.app.flags.FLAGS
            tf.app.flags.DEFINE_integer("batch_size", 2, "")
            def _variable(name, shape):
                return tf.get_variable(name, shape)
            def inference(images):
                with tf.variable_scope("conv1"):
                    h = tf.nn.relu(tf.nn.conv2d(images, _variable("weights", [3, 3, 3, 4]), [1, 2, 2, 1], "SAME"))
                with tf.variable_scope("local"):
                    h = tf.reshape(h, [FLAGS.batch_size, -1])
                    return tf.matmul(h, _variable("weights", [h.get_shape()[1].value, cifar_input.NUM_CLASSES]))
            def loss(logits, labels):
                return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(logits=logits, labels=labels))
            """,
            "cifar_input.py": "IMAGE_SIZE = 24\nNUM_CLASSES = 10",
        },
        "import cifar; x = tf.placeholder(tf.float32, [2, 24, 24, 3]); save([x], [cifar.inference(x)])",
        ["images"],
        ["output"],
    ),
    "class that is handed its tensors": Repository(
        {
            "alexnet.py": """
            import numpy as np, tensorflow as tf
            class AlexNet(object):
                def __init__(self, x, keep_prob, num_classes, skip_layer, weights_path="DEFAULT"):
                    self.X, self.KEEP_PROB, self.NUM_CLASSES = x, keep_prob, num_classes
                    self.create()
                def create(self):
                    h = tf.layers.conv2d(self.X, 4, 5, 4, name="conv1")
                    h = tf.layers.dense(tf.reshape(h, [-1, 6 * 6 * 4]), 8, name="fc7")
                    self.fc7 = tf.nn.dropout(h, self.KEEP_PROB)
                    self.fc8 = tf.layers.dense(self.fc7, self.NUM_CLASSES, name="fc8")
                def load_initial_weights(self, session):
                    for name, value in np.load("alexnet.npy").item().items():
                        session.run(tf.get_variable(name).assign(value))
            """,
            "finetune.py": """
            import tensorflow as tf
            from alexnet import AlexNet
            batch_size, num_classes, train_layers = 128, 2, ["fc8"]
            x = tf.placeholder(tf.float32, [batch_size, 27, 27, 3])
            keep_prob = tf.placeholder(tf.float32)
            model = AlexNet(x, keep_prob, num_classes, train_layers)
            with tf.Session() as sess:
                for line in open("/data/train.txt"):
                    sess.run(model.fc8)
            """,
        },
        """
        from alexnet import *
        x = tf.placeholder(tf.float32, [None, 27, 27, 3])
        save([x], [AlexNet(x, 1.0, 2, []).fc8])
        """,
        ["x"],
        ["fc8"],
    ),
    "settings in a class, and a base model": Repository(
        {
            "base/base_model.py": """
            import tensorflow as tf
            class BaseModel:
                def __init__(self, config):
                    self.config = config
                    self.global_step = tf.Variable(0, trainable=False, name="global_step")
            """,
            "models/example.py": """
            import tensorflow as tf
            from base.base_model import BaseModel
            class ExampleModel(BaseModel):
                def __init__(self, config):
                    super(ExampleModel, self).__init__(config)
                    self.build_model()
                    self.saver = tf.train.Saver(max_to_keep=self.config.max_to_keep)
                def build_model(self):
                    self.is_training = tf.placeholder(tf.bool)
                    self.x = tf.placeholder(tf.float32, shape=[None] + self.config.state_size)
                    self.y = tf.placeholder(tf.float32, shape=[None, 10])
                    d1 = tf.layers.dense(self.x, 12, tf.nn.relu, name="dense1")
                    d1 = tf.layers.dropout(d1, training=self.is_training)
                    d2 = tf.layers.dense(d1, 10, name="dense2")
                    with tf.name_scope("loss"):
                        self.cross_entropy = tf.losses.softmax_cross_entropy(self.y, d2)
                        self.train_step = tf.train.AdamOptimizer(self.config.learning_rate).minimize(self.cross_entropy)
                        right = tf.equal(tf.argmax(d2, 1), tf.argmax(self.y, 1))
                        self.accuracy = tf.reduce_mean(tf.cast(right, tf.float32))
            """,
            "configs/example.json": '{\n "learning_rate": 0.001,\n "state_size": [20],\n "max_to_keep": 5\n}',
        },
        """
        from argparse import Namespace
        from models.example import ExampleModel
        m = ExampleModel(Namespace(learning_rate=0.1, state_size=[20], max_to_keep=5))
        save([m.x], [tf.get_default_graph().get_tensor_by_name("dense2/BiasAdd:0")], {m.is_training: False})
        """,
        ["x"],
        ["dense2"],
    ),
    "build method, with the mean taken off": Repository(
        {
            "vgg.py": """
            import tensorflow as tf
            MEAN = [103.9, 116.8, 123.7]
            class Vgg:
                def __init__(self, npy_path=None, trainable=True, dropout=0.5):
                    self.trainable = trainable
                def build(self, rgb, train_mode=None):
                    red, green, blue = tf.split(rgb * 255.0, 3, 3)
                    bgr = tf.concat([blue - MEAN[0], green - MEAN[1], red - MEAN[2]], 3)
                    assert bgr.get_shape().as_list()[1:] == [20, 20, 3]
                    self.conv1 = tf.layers.conv2d(bgr / 100, 2, 3, name="conv1")
                    self.fc8 = tf.layers.dense(tf.layers.flatten(self.conv1), 5, name="fc8")
                    self.prob = tf.nn.softmax(self.fc8, name="prob")
            """,
            "test_vgg.py": """
            import tensorflow as tf, vgg
            images = tf.placeholder("float", [2, 20, 20, 3])
            vgg.Vgg().build(images)
            """,
        },
        "import vgg; x = tf.placeholder(tf.float32, [None, 20, 20, 3]); n = vgg.Vgg(); n.build(x); save([x], [n.prob])",
        ["rgb"],
        ["prob"],
        ["range = [0, 1]"],
    ),
    "style transfer, with unnamed variables": Repository(
        {
            "src/transform.py": """
            import tensorflow as tf
            def net(image):
                return tf.nn.tanh(_conv(_residual(_conv(image, 4)), 3)) * 150 + 255. / 2
            def _residual(x):
                return x + _conv(x, 4)
            def _conv(x, filters):
                _, rows, cols, channels = [i.value for i in x.get_shape()]
                x = tf.nn.conv2d(x, tf.Variable(tf.zeros([3, 3, channels, filters])), [1, 1, 1, 1], "SAME")
                mean, variance = tf.nn.moments(x, [1, 2], keep_dims=True)
                return tf.Variable(tf.ones([filters])) * (x - mean) / (variance + 1e-3) ** .5
            """,
            "src/vgg.py": """
            import scipy.io, tensorflow as tf
            def net(data_path, input_image):
                return tf.nn.conv2d(input_image, scipy.io.loadmat(data_path)["layers"][0], [1, 1, 1, 1], "SAME")
            """,
        },
        """
        from src import transform
        x = tf.placeholder(tf.float32, [None, 12, 20, 3])
        save([x], [transform.net(x)], path='wave.ckpt')
        """,
        ["image"],
        ["output"],
    ),
    "Estimator": Repository(
        {
            "mnist.py": """
            import tensorflow as tf
            def model_fn(features, labels, mode, params):
                h = tf.layers.conv2d(tf.reshape(features, [-1, 28, 28, 1]), params["filters"], 5, 4)
                h = tf.layers.dropout(tf.layers.flatten(h), 0.4, training=mode == tf.estimator.ModeKeys.TRAIN)
                logits = tf.layers.dense(h, 10)
                predictions = {"classes": tf.argmax(logits, 1), "probabilities": tf.nn.softmax(logits)}
                if mode == tf.estimator.ModeKeys.PREDICT:
                    return tf.estimator.EstimatorSpec(mode=mode, predictions=predictions)
                return tf.estimator.EstimatorSpec(mode, loss=tf.losses.sparse_softmax_cross_entropy(labels, logits))
            def main(_):
                tf.estimator.Estimator(model_fn, "out", params={"filters": 3}).train(input_fn)
            """
        },
        """
        from mnist import model_fn
        x = tf.placeholder(tf.float32, [None, 28, 28, 1])
        save([x], list(model_fn(x, 0, "infer", {"filters": 3}).values()), path="out/model.ckpt-900")
        """,
        ["features"],
        ["classes", "probabilities"],
    ),
    "slim network whose scope changes no weight": Repository(
        {
            "scopes.py": """
            import tensorflow as tf
            slim = tf.contrib.slim
            def usual_arg_scope(padding="VALID"):
                with slim.arg_scope([slim.conv2d], activation_fn=tf.nn.elu):
                    with slim.arg_scope([slim.max_pool2d], padding=padding) as scope:
                        return scope
            """,
            "net.py": """
            import tensorflow as tf, scopes
            slim = tf.contrib.slim
            small_arg_scope = scopes.usual_arg_scope
            def small(images):
                return slim.fully_connected(tf.reduce_mean(slim.max_pool2d(slim.conv2d(images, 4, 3), 3), [1, 2]), 5)
            """,
            "train.py": """
            import tensorflow as tf, net
            def main():
                with tf.contrib.slim.arg_scope(net.small_arg_scope("SAME")):
                    logits = net.small(tf.placeholder(tf.float32, [None, 8, 8, 3]))
            """,
        },
        """
        import net
        x = tf.placeholder(tf.float32, [None, 8, 8, 3])
        with tf.contrib.slim.arg_scope(net.small_arg_scope("SAME")):
            save([x], [net.small(x)])
        """,
        ["images"],
        ["output"],
        ['arg_scope = "scopes:usual_arg_scope"', 'padding = "SAME"'],
    ),
    "slim network with no last layer by default, and a scope in a variable": Repository(
        {
            "net.py": """
            import tensorflow as tf
            slim = tf.contrib.slim
            def small_arg_scope():
                with slim.arg_scope([slim.fully_connected], activation_fn=tf.tanh) as scope:
                    return scope
            def small(x, num_classes=None):
                hidden = slim.fully_connected(x, 4)
                return slim.fully_connected(hidden, num_classes) if num_classes else hidden
            """,
            "train.py": """
            import tensorflow as tf, net
            def main(data):
                scope = net.small_arg_scope()
                with tf.contrib.slim.arg_scope(scope):
                    logits = net.small(tf.placeholder(tf.float32, [None, 6]), data.count())
            """,
        },
        """
        import net
        x = tf.placeholder(tf.float32, [None, 6])
        with tf.contrib.slim.arg_scope(net.small_arg_scope()):
            save([x], [net.small(x, 7)])
        """,
        ["x"],
        ["output"],
        ['arg_scope = "net:small_arg_scope"', "num_classes = 7"],
    ),
    "script that loads its data and trains at import": Repository(
        {
            "train.py": """
            import numpy as np, tensorflow as tf
            rows = np.load("rows.npy")
            x = tf.placeholder(tf.float32, [None, 6])
            truth = tf.placeholder(tf.float32, [None, 3])
            y = tf.layers.dense(x, 3)
            step = tf.train.GradientDescentOptimizer(0.5).minimize(tf.nn.l2_loss(y - truth))
            with tf.Session() as sess:
                for row in rows:
                    sess.run(step, feed_dict={x: row[:, :6], truth: row[:, 6:]})
            """
        },
        "x = tf.placeholder(tf.float32, [None, 6]); save([x], [tf.layers.dense(x, 3)])",
        ["x"],
        ["y"],
        ['entry = "train:"'],
    ),
    "detector that counts what suppression kept": Repository(
        {},
        """
        x = tf.placeholder(tf.float32, [None, 6, 4], name="features")
        def keep(row):
            kept = tf.image.non_max_suppression(row, row[:, 0], 6)
            return tf.pad(tf.gather(row, kept), [[0, 6 - tf.size(kept)], [0, 0]]), tf.size(kept)
        boxes, count = tf.map_fn(keep, tf.layers.dense(x, 4), (tf.float32, tf.int32))
        save([x], [tf.identity(boxes, "detection_boxes"), tf.to_float(count, "num_detections")], frozen=True)
        """,
        ["features"],
        ["detection_boxes", "num_detections"],
    ),
    "frozen detector": Repository(
        {"labels.txt": "cat\ndog\n"},
        """
        x = tf.placeholder(tf.uint8, [None, None, None, 3], name="image_tensor")
        h = tf.layers.conv2d(tf.image.resize_bilinear(tf.cast(x, tf.float32), [8, 8]) / 127.5 - 1, 4, 3, 2)
        corners = tf.sigmoid(tf.reshape(tf.layers.conv2d(h, 2, 1), [-1, 9, 2])) / 2
        scores = tf.sigmoid(tf.reshape(tf.layers.conv2d(h, 2, 1), [-1, 9, 2]))
        ends = [tf.identity(tf.concat([corners, corners + 0.3], 2), "detection_boxes"),
                tf.identity(tf.reduce_max(scores, 2), "detection_scores"),
                tf.add(tf.cast(tf.argmax(scores, 2), tf.float32), 1, "detection_classes"),
                tf.identity(tf.reduce_sum(tf.cast(scores[:, :, 0] > 0, tf.float32), 1), "num_detections")]
        save([x], ends, frozen=True)
        """,
        ["image_tensor"],
        ["detection_boxes", "detection_scores", "detection_classes", "num_detections"],
        ["image = true", 'kind = "detections", labels'],
    ),
    "text recogniser with CTC": Repository(
        {},
        """
        x = tf.placeholder(tf.float32, [None, 8, 4], name="inputs")
        lengths = tf.placeholder(tf.int32, [None], name="seq_len")
        targets = tf.sparse_placeholder(tf.int32)
        states, _ = tf.nn.dynamic_rnn(tf.nn.rnn_cell.LSTMCell(5), x, lengths, dtype=tf.float32)
        logits = tf.transpose(tf.layers.dense(states, 6), [1, 0, 2])
        tf.train.AdamOptimizer().minimize(tf.reduce_mean(tf.nn.ctc_loss(targets, logits, lengths)))
        decoded, _ = tf.nn.ctc_greedy_decoder(logits, lengths)
        best = tf.sparse_tensor_to_dense(decoded[0], -1, name="decoded")
        tf.reduce_mean(tf.edit_distance(tf.cast(decoded[0], tf.int32), targets))
        save([x, lengths], [best], meta=True, recorded=[np.ones([2, 8, 4], "f"), np.array([8, 8], "i")])
        """,
        ["inputs", "seq_len"],
        ["dense", "decoded"],
    ),
    "segmenter with a flattened loss, and a stored switch": Repository(
        {},
        """
        training = tf.Variable(True, trainable=False, name="is_training")
        x = tf.placeholder("float", [None, None, None, 1], name="x")
        mask = tf.placeholder("float", [None, None, None, 2])
        h = tf.layers.conv2d(x, 3, 3, padding="same")
        logits = tf.layers.conv2d(tf.cond(training, lambda: tf.nn.dropout(h, 0.5), lambda: h), 2, 1)
        flat_logits, flat_mask = tf.reshape(logits, [-1, 2]), tf.reshape(mask, [-1, 2])
        loss = tf.nn.softmax_cross_entropy_with_logits(logits=flat_logits, labels=flat_mask)
        tf.train.AdamOptimizer().minimize(tf.reduce_mean(loss))
        with tf.name_scope("results"):
            raised = tf.exp(logits - tf.reduce_max(logits, 3, keepdims=True))
            shares = raised / tf.reduce_sum(raised, 3, keepdims=True)
            tf.reduce_mean(tf.cast(tf.equal(tf.argmax(shares, 3), tf.argmax(mask, 3)), "float"))
        save([x], [shares], {training.value(): False}, meta=True)
        """,
        ["x"],
        ["conv2d_1", "results"],
    ),
    "Keras class with a static build": Repository(
        {
            "pyimage/lenet.py": """
            from keras import backend as K
            from keras.layers.convolutional import Conv2D, MaxPooling2D
            from keras.layers.core import Dense, Flatten
            from keras.models import Sequential
            class LeNet:
                @staticmethod
                def build(width, height, depth, classes):
                    model = Sequential()
                    model.add(Conv2D(4, (5, 5), padding="same", input_shape=(height, width, depth), name="picture"))
                    model.add(MaxPooling2D(2))
                    model.add(Flatten())
                    model.add(Dense(classes, activation="softmax", name="kind"))
                    return model
            """,
            "train.py": """
            import argparse
            from pyimage.lenet import LeNet
            parser = argparse.ArgumentParser()
            parser.add_argument("--dataset", required=True)
            args = vars(parser.parse_args())
            data = load(args["dataset"]) / 255.0
            model = LeNet.build(width=28, height=28, depth=3, classes=len(binarizer.classes_))
            model.fit(data)
            """,
        },
        "from pyimage.lenet import LeNet; save_keras(LeNet.build(28, 28, 3, 6))",
        ["picture_input"],
        ["kind"],
        ["range = [0, 1]"],
    ),
    "Keras model that a class keeps": Repository(
        {
            "agent_net.py": """
            from keras.layers import Dense
            from keras.models import Sequential
            from keras.optimizers import Adam
            class DQNAgent:
                def __init__(self, state_size, action_size):
                    self.state_size, self.action_size = state_size, action_size
                    self.model = self._build_model()
                def _build_model(self):
                    model = Sequential([Dense(24, input_dim=self.state_size, name="state")])
                    model.add(Dense(self.action_size, name="q"))
                    model.compile(loss="mse", optimizer=Adam(lr=0.001))
                    return model
                def replay(self, batch):
                    self.model.fit(*batch)
            if __name__ == "__main__":
                import gym
                env = gym.make("CartPole-v1")
                agent = DQNAgent(env.observation_space.shape[0], env.action_space.n)
            """
        },
        "from agent_net import DQNAgent; save_keras(DQNAgent(4, 2).model, 'cartpole.h5')",
        ["state_input"],
        ["q"],
    ),
    "Keras application with its own preprocessing": Repository(
        {
            "model.py": """
            import tensorflow as tf
            def get_model(classes):
                photo = tf.keras.Input((32, 32, 3), name="photo")
                x = tf.keras.layers.Conv2D(2, 3)(tf.keras.applications.resnet50.preprocess_input(photo))
                x = tf.keras.layers.GlobalAvgPool2D()(x)
                return tf.keras.Model(photo, tf.keras.layers.Dense(classes, name="kind")(x))
            """
        },
        "from model import get_model; save_keras(get_model(3), top=255)",
        ["photo"],
        ["kind"],
        ["range = [0, 255]"],
    ),
    "function given dicts of variables": Repository(
        {
            "cnn.py": """
            import tensorflow as tf
            n_input, n_classes = 784, 10
            x = tf.placeholder(tf.float32, [None, n_input])
            keep_prob = tf.placeholder(tf.float32)
            weights = {"wc": tf.Variable(tf.zeros([5, 5, 1, 2])), "out": tf.Variable(tf.zeros([98, n_classes]))}
            def conv_net(x, weights, dropout):
                h = tf.nn.conv2d(tf.reshape(x, [-1, 28, 28, 1]), weights["wc"], [1, 4, 4, 1], "SAME")
                return tf.matmul(tf.nn.dropout(tf.reshape(h, [-1, 98]), dropout), weights["out"])
            if __name__ == "__main__":
                pred = conv_net(x, weights, keep_prob)
            """
        },
        "from cnn import *; save([x], [conv_net(x, weights, 1.0)])",
        ["x"],
        ["output"],
    ),
    "GAN class with a sampler": Repository(
        {
            "model.py": """
            import tensorflow as tf
            class DCGAN(object):
                def __init__(self, sess, batch_size=2, z_dim=100, gf_dim=64):
                    self.batch_size, self.z_dim, self.gf_dim = batch_size, z_dim, gf_dim
                    self.build_model()
                def build_model(self):
                    self.inputs = tf.placeholder(tf.float32, [self.batch_size, 4, 4, 1], name="real_images")
                    self.z = tf.placeholder(tf.float32, [None, self.z_dim], name="z")
                    self.G = self.generator(self.z, True, False)
                    real, fake = self.discriminator(self.inputs, False), self.discriminator(self.G, True)
                    self.sampler = self.generator(self.z, False, True)
                    entropy = tf.nn.sigmoid_cross_entropy_with_logits
                    self.d_loss = tf.reduce_mean(entropy(logits=real, labels=tf.ones_like(real)))
                    self.g_loss = tf.reduce_mean(entropy(logits=fake, labels=tf.ones_like(fake)))
                def discriminator(self, image, reuse):
                    with tf.variable_scope("discriminator", reuse=reuse):
                        return tf.layers.dense(tf.layers.flatten(tf.layers.conv2d(image, 3, 3)), 1)
                def generator(self, z, train, reuse):
                    with tf.variable_scope("generator", reuse=reuse):
                        h = tf.reshape(tf.layers.dense(z, 4 * self.gf_dim), [-1, 2, 2, self.gf_dim])
                        h = tf.layers.batch_normalization(h, training=train)
                        return tf.tanh(tf.layers.conv2d_transpose(h, 1, 2, 2))
            """
        },
        "from model import DCGAN; m = DCGAN(None, z_dim=10, gf_dim=8); save([m.z], [m.sampler])",
        ["z"],
        ["sampler"],
    ),
    "notebook whose cell was run twice": Repository(
        {},
        """
        for run in range(2):
            x, y = tf.placeholder(tf.float32, (None, 6)), tf.placeholder(tf.int32, (None))
            logits = tf.matmul(x, tf.Variable(tf.zeros([6, 4]))) + tf.Variable(tf.zeros(4))
            loss = tf.nn.softmax_cross_entropy_with_logits(labels=tf.one_hot(y, 4), logits=logits)
            tf.train.AdamOptimizer().minimize(tf.reduce_mean(loss))
        save([x], [logits], meta=True)
        """,
        ["input"],
        ["output"],
    ),
    "upscaler that was trained on patches": Repository(
        {},
        """
        images, labels = (tf.placeholder(tf.float32, [None, 9, 9, 1], name=name) for name in ("images", "labels"))
        sharp = tf.layers.conv2d(images, 1, 3, padding="same", name="sharp")
        tf.summary.scalar("spread", tf.reduce_mean(tf.square(sharp - tf.reduce_mean(sharp))))
        tf.train.GradientDescentOptimizer(1).minimize(tf.reduce_mean(tf.square(labels - sharp)))
        save([images], [sharp], meta=True)
        """,
        ["images"],
        ["sharp"],
        ["shape = [-1, -1, -1, 1]"],
    ),
    "function that returns its placeholder": Repository(
        {
            "dqn.py": """
            import tensorflow as tf
            def train(session, step):
                while True:
                    session.run(step)
            def createNetwork(train=False):
                print(train)
                s = tf.placeholder("float", [None, 16])
                readout = tf.matmul(s, tf.Variable(tf.zeros([16, 2])))
                return s, readout
            """
        },
        "import dqn; s, q = dqn.createNetwork(); save([s], [q])",
        ["s"],
        ["readout"],
    ),
    "class that gives a Keras model when called": Repository(
        {
            "wide.py": """
            from keras import layers, models
            class WideNet:
                def __init__(self, k=8):
                    self._k = k
                def __call__(self):
                    face = layers.Input((6,), name="face")
                    return models.Model(face, layers.Dense(11, name="age")(layers.Dense(2 * self._k)(face)))
            """
        },
        "from wide import WideNet; save_keras(WideNet(2)())",
        ["face"],
        ["age"],
    ),
    "class that takes settings and tensors, and builds later": Repository(
        {
            "config.yaml": "model:\n  width: 4\n",
            "resnet.py": """
            import tensorflow as tf
            class ResNet(object):
                def __init__(self, hps, images, labels, mode):
                    self.hps, self._images = hps, images
                def build_graph(self):
                    self.predictions = tf.nn.softmax(tf.layers.dense(self._images, self.hps.width))
            """,
        },
        """
        import argparse, resnet
        x = tf.placeholder(tf.float32, [None, 9])
        net = resnet.ResNet(argparse.Namespace(width=4), x, None, "eval")
        net.build_graph()
        save([x], [net.predictions])
        """,
        ["images"],
        ["predictions"],
    ),
    "function that returns several Keras models": Repository(
        {
            "ae.py": """
            from keras import Model, layers
            def autoencoder():
                x = layers.Input((8,), name="reading")
                code = layers.Dense(2)(x)
                return Model(x, code), Model(x, layers.Dense(8, name="rebuilt")(code))
            """
        },
        "import ae; save_keras(ae.autoencoder()[1])",
        ["reading"],
        ["rebuilt"],
    ),
}
