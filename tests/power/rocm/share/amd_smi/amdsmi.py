"""A stand-in for ROCm's binding, with the keys and the "N/A" of version 7.0.

GPU 0 reports as an MI300 does, and GPUs 1 and 2 as earlier ones. The runtime numbers them 2, 0, 1.
"""

import itertools
import time

_POWER_CAPPED = itertools.count()


class AmdSmiException(Exception):
    pass


def amdsmi_init():
    pass


def amdsmi_get_processor_handles():
    return [0, 1, 2]


def amdsmi_get_gpu_kfd_info(gpu):
    return {"node_id": (4, 2, 3)[gpu]}


def amdsmi_get_gpu_enumeration_info(gpu):
    return {"drm_render": 128 + gpu, "hip_uuid": f"GPU-{gpu}00000000000abcd"}


def amdsmi_get_gpu_device_uuid(gpu):
    return f"amd-{gpu}"


def amdsmi_get_gpu_asic_info(gpu):
    return {"market_name": "Fake MI300X"}


def amdsmi_get_gpu_vram_usage(gpu):
    return {"vram_total": 196592, "vram_used": 283}


def amdsmi_get_gpu_driver_info(gpu):
    return {"driver_version": "6.12.12"}


def amdsmi_get_energy_count(gpu):
    if gpu:
        raise AmdSmiException("not supported")
    return {"energy_accumulator": int(time.monotonic() * 600e6 / 15.3), "counter_resolution": 15.3}


def amdsmi_get_gpu_metrics_info(gpu):
    return {
        "current_socket_power": "N/A" if gpu else 600,
        "average_socket_power": 17 if gpu else "N/A",
        "current_gfxclk": 2100,
        "current_uclk": 1300,
        "temperature_hotspot": 70,
        "average_gfx_activity": 99,
        "throttle_status": False if gpu else "N/A",
        "ppt_residency_acc": "N/A" if gpu else next(_POWER_CAPPED),
        "socket_thm_residency_acc": "N/A" if gpu else 5,
    }
