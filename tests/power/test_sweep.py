import pytest

from tests.power.rig import nvml_uuid
from tests.sweeps import fixed, simulated


def test_a_sweep_measures_the_gpus_that_it_was_given(sweep, nvml):
    sweep.env |= nvml | {"CUDA_VISIBLE_DEVICES": "4,1,0"}
    sweep.recipe(server=simulated() | {"gpus": 2}, power="required", workloads={"w": fixed([2])})
    sweep.run()
    power, point = sweep.read("small/w/c2/power.json"), sweep.read("small/w/c2/point.json")
    assert [device["gpu"] for device in power["devices"]] == [nvml_uuid(5), nvml_uuid(2)]
    joules = 700 * point["duration_s"]
    assert float(sweep.rows()[0]["j_per_output_token"]) == pytest.approx(joules / 64, rel=1e-3)
    assert not sweep.strays()


def test_required_power_without_gpus_is_refused_by_plan(sweep):
    recipe = sweep.recipe(power="required", workloads={"w": fixed([2])})
    message = sweep.command("plan", recipe, expect=2)
    assert "small.yaml" in message
    assert "power is required, but cannot be measured" in message
