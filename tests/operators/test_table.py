"""A quick, seeded part of the operator tests. tests/system/test_operators.py has the whole, and for every engine."""


def test_a_sample_of_the_rows_computes_as_tensorflow_does(rig, tmp_path):
    rig.python(
        tmp_path,
        """
        from tests.operators.examples import EXAMPLES
        from tests.operators.rows import check_examples
        chosen = np.random.default_rng(0).choice(sorted(EXAMPLES), 16, replace=False)
        hardest = ["Log1p", "Assert/loop", "Assert/tf1-branch", "NonMaxSuppressionV3/boxes", "+mask-after"]
        hardest += ["+max-of-relu", "+max-of-found", "TensorArrayV3/long", "CombinedNonMaxSuppression"]
        verdicts = check_examples("litert", [*map(str, chosen), *hardest])
        assert [verdicts[name].refusal for name in hardest] == [None] * len(hardest)
        assert not verdicts["+mask-after"].turned_down
        assert check_examples("litert+winograd", ["Conv2D/wide-relu"])["Conv2D/wide-relu"].refusal is None
        """,
    )


def test_some_random_graphs_compute_as_tensorflow_does(rig, tmp_path):
    rig.python(tmp_path, "from tests.operators.composing import check_graphs; check_graphs('litert', 5)")


def test_a_wrong_length_never_reaches_the_kernel_that_would_write_outside_its_tensor(rig, tmp_path):
    rig.python(
        tmp_path,
        """
        from tests.operators.examples import EXAMPLES, SHAPE
        from tests.operators.rows import specs_of
        from tests.operators.trial import Reference
        reference = Reference(EXAMPLES["ReverseSequence"], specs_of(["x", "i"], "litert"))
        sample = {"x": np.ones((2, *SHAPE[1:]), np.float32), "i": np.ones((2, *SHAPE[1:]), np.int32)}
        with reference.served("litert", sample) as ask:
            for length in (-1, 5, 10**5, 10**7):
                lengths = sample["i"].copy()
                lengths[1] = length
                refusal = ask(sample | {"i": lengths})
                assert "out of range" in str(refusal), (length, refusal)
        """,
    )


def test_a_wrong_size_is_the_callers_fault_even_if_a_kernel_fails_before_the_assertion_is_read(rig, tmp_path):
    rig.python(
        tmp_path,
        """
        import tensorflow as tf
        from agent.errors import Refused
        from tests.operators.trial import Reference
        steps = [
            (lambda x: tf.image.crop_to_bounding_box(x, 1, 1, 4, 4), (4, 4)),
            (lambda x: tf.image.pad_to_bounding_box(x, 0, 0, 8, 8), (9, 9)),
            (lambda x: tf.image.resize_with_pad(x, 8, 8), (1, 200)),
        ]
        for step, size in steps:
            reference = Reference(step, {"x": ("float32", (None, None, None, 3))})
            wrong = {"x": np.ones((1, *size, 3), np.float32)}
            assert reference.answer(wrong) is None
            with reference.served("litert", {"x": np.ones((1, 6, 6, 3), np.float32)}) as ask:
                refusal = ask(wrong)
                assert isinstance(refusal, Refused), refusal
        """,
    )


def test_a_models_own_choice_of_a_one_hot_row_is_not_taken_for_a_lookup(rig, tmp_path):
    """The crop is lowered, which makes every operation anew under our own names."""
    rig.python(
        tmp_path,
        """
        from tests.operators.examples import EXAMPLES, SHAPE
        from tests.operators.rows import specs_of
        from tests.operators.trial import Reference
        def graph(x, p):
            return EXAMPLES["+chosen-one-hot"](x, p), EXAMPLES["CropAndResize"](x)
        reference = Reference(graph, specs_of(["x", "p"], "litert"))
        x = np.random.default_rng(0).random((2, *SHAPE[1:]), np.float32)
        requests = [{"x": x, "p": np.full(x.shape, chosen)} for chosen in (True, False)]
        with reference.served("litert", requests[0]) as ask:
            for request in requests:
                np.testing.assert_allclose(ask(request)["y0"], reference.answer(request)["y0"], atol=1e-5, strict=True)
        """,
    )
