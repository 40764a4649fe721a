from tests.support import run_python


def test_two_replicas_act_as_one_device():
    assert "replicas agree" in run_python("-m", "tests.backends.replicas", JAX_NUM_CPU_DEVICES="2")
