"""Logs in the forms that the vendors' tools write. GPU n draws 100 (n + 1) watts."""

from datetime import UTC, datetime

T0 = 1_772_373_600
NVIDIA_HEADER = "timestamp, index, power.draw [W], temperature.gpu, utilization.gpu [%]"
_LISTS = ",".join(
    f'"{[value] * count}"' for value, count in (("N/A", 4), ("N/A", 32), (0, 8), (0, 40), (0, 4))
)
_CLOCKS = ("clk", "min_clk", "max_clk", "clk_locked", "deep_sleep")
AMD_HEADER = (
    "timestamp,gpu,gfx_activity,umc_activity,mm_activity,vcn_activity,jpeg_activity,gfx_busy_inst_xcp_0,"
    "jpeg_busy_xcp_0,vcn_busy_xcp_0,socket_power,gfx_voltage,soc_voltage,mem_voltage,throttle_status,"
    f"power_management,{','.join(f'gfx_{n}_{name}' for n in range(19) for name in _CLOCKS)},edge,hotspot,mem"
)


def nvidia_lines(seconds=range(21), gpus=2, zone=UTC, ripple=lambda: 0):
    yield NVIDIA_HEADER
    for second in seconds:
        stamp = f"{datetime.fromtimestamp(T0 + second, zone):%Y/%m/%d %H:%M:%S}"
        for gpu in range(gpus):
            yield f"{stamp}.{gpu:03}, {gpu}, {100 * (gpu + 1) + ripple():.2f} W, 60, 98 %"


def amd_lines(seconds=range(21), gpus=2):
    yield "'CTRL' + 'C' to stop watching output:"
    clocks = ",".join(["2100,500,2400,DISABLED,ENABLED"] * 19)
    for second in seconds:
        yield AMD_HEADER
        for gpu in range(gpus):
            watts = 100 * (gpu + 1)
            yield f"{T0 + second},{gpu},98,9,N/A,{_LISTS},{watts},N/A,N/A,N/A,N/A,ENABLED,{clocks},N/A,60,50"
        yield ""
