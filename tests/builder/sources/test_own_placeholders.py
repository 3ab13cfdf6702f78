"""TF1 source that makes its own placeholders needs only `node` names in model.toml."""

from tests.builder.tiny import W, X

NET = """
import tensorflow as tf

class Config:
    width = 2

def layer(x, width=2):
    return x @ tf.get_variable("dense/w", (3, width))

class Constructed:
    def __init__(self, sess, config):
        self.x = tf.placeholder(tf.float32, [None, 3])
        self.keep = tf.placeholder(tf.float32)
        self.truth = tf.placeholder(tf.float32, [None, 2], name="truth")
        with tf.name_scope("head"):
            self.ends = {"y": tf.identity(tf.nn.dropout(layer(self.x, config.width), self.keep), "scores")}
        with tf.device("/gpu:0"):
            self.count = tf.Variable(0.0)
        self.step = tf.train.AdamOptimizer().minimize(tf.nn.l2_loss(self.ends["y"] - self.truth))
        sess.run(tf.global_variables_initializer())
        sess.graph.finalize()

class OwnGraph:
    def build(self, peek=False):
        self.graph = tf.Graph()
        with self.graph.as_default():
            x = tf.placeholder(tf.float32, [None, 3], "input")
            w = tf.Variable(tf.zeros((3, 2)), name="renamed")
            self.y = x @ w
            session = tf.Session()
            tf.train.Saver({"dense/w": w}).restore(session, "/home/trainer/model.ckpt")
            if peek:
                self.y = x @ session.run(w)

class Given:
    def __init__(self, x):
        self.y = layer(x)

def returning():
    x = tf.placeholder(tf.float32, [None, 3])
    return x, layer(x)
"""
SCRIPT = "import tensorflow as tf, net\nx = tf.placeholder(tf.float32, [None, 3])\ny = net.layer(x)\n"
SCRIPT += "tf.summary.histogram('y', y)\n"
CONSTRUCTED = 'graph.entry = "net:Constructed"\ngraph.constants."self.keep" = 1.0\ninputs.x.node = "self.x"\n'
OWN_GRAPH = 'graph.entry = "net:OwnGraph.build"\ninputs.x.node = "input"\noutputs.y = {}\n'
SERVED = [
    CONSTRUCTED + 'graph.init.config.width = 2\noutputs.y.node = "head/scores:0"',
    CONSTRUCTED + 'graph.init.config = "net:Config()"\noutputs.y.node = "self.ends[\'y\']"',
    OWN_GRAPH,
    'graph.entry = "net:Given"\ninputs.x = { dtype = "float32", shape = [-1, 3] }\noutputs.y.node = "self.y"',
    'graph.entry = "net:returning"\ninputs.x.node = "result[0]"\noutputs.y.node = "result[1]"',
    'graph.entry = "script.py:"\ninputs.x = {}\noutputs.y = {}',
]
REFUSED = {
    CONSTRUCTED + 'graph.init.config.width = 2\noutputs.y.node = "scores"': "Did you mean 'head/scores'?",
    CONSTRUCTED + 'graph.init.config.width = 2\noutputs.y.node = "self.ends.z"': "Did you mean 'self.ends.y'?",
    OWN_GRAPH + "graph.arguments.peek = true": "net.py, line 32: RuntimeError: the code reads values",
    'graph = { entry = "net:returning", init.a = 1 }\ninputs.x.node = "x"\noutputs.y = {}': "init is for a class",
}


def test_the_ways_in_which_source_keeps_its_tensors(rig, tiny):
    folder = tiny(files={"net.py": NET, "script.py": SCRIPT})
    code = f"""
folder = Path({str(folder)!r})
for toml in {SERVED!r}:
    read = Read(write(folder, {{"model.toml": toml}}))
    read.assert_answers(np.float32({X.tolist()}), [{(X @ W).tolist()}])
    assert read.context.features == {{"old-source"}}
for toml, part in {REFUSED!r}.items():
    refusal = Read(write(folder, {{"model.toml": toml}})).refusal
    assert part in refusal, refusal
"""
    rig.reading(folder.parent, code)


CALLS = """
import tensorflow as tf
def plain(x, width=2):
    return tf.matmul(x, tf.get_variable("dense/w", [3, width]))
def after_setting(width, x):
    return plain(x, width)
def with_session(sess, x):
    return plain(x)
class Net:
    def __init__(self, x):
        self.x = x
    def build(self):
        return plain(self.x)
WIDTH = 2
"""


def test_a_call_that_an_older_agent_cannot_make_needs_the_feature(rig, tiny):
    graphs = {
        '{ entry = "net:plain", arguments.width = 2 }': set(),
        '{ entry = "net:after_setting", arguments.width = 2 }': {"old-source"},
        '{ entry = "net:with_session" }': {"old-source"},
        '{ entry = "net:Net.build" }': {"old-source"},
        '{ entry = "net:plain", arguments.width = "net:WIDTH" }': {"old-source"},
    }
    ends = 'inputs.x = { dtype = "float32", shape = [-1, 3] }\noutputs.y = {}\ngraph = '
    folder = tiny(files={"net.py": CALLS})
    code = f"""
for graph, features in {graphs!r}.items():
    read = Read(write(Path({str(folder)!r}), {{"model.toml": {ends!r} + graph}}))
    read.assert_answers(np.float32({X.tolist()}), [{(X @ W).tolist()}])
    assert read.context.features == features, graph
"""
    rig.reading(folder.parent, code)


def test_a_class_is_published_and_built_on_a_device(rig, tiny):
    folder = tiny(toml=SERVED[1] + "\n", files={"net.py": NET}, x=X, y=X @ W)
    packed = rig.pack(folder, exports=())
    assert [tensor.name for tensor in packed.contents.weights] == ["dense/w"]
    assert packed.contents.requires == rig.pack(folder, check=False).contents.requires == ("build", "old-source")
