# tokensweep: resolve -> prepare -> serve -> measure, evaluate -> power -> summarize -> compare -> report.

from snakemake.utils import min_version

from tokensweep.sweep.graph import JOB, Jobs, end_with_parent, script

min_version("9.27")

if workflow.is_main_process:
    from tokensweep.sweep.lifecycle import Sweep

    sweep = Sweep(config, workflow)
    RUN = sweep.run

    # Every pending job is named, or a partial summary would pass for a finished sweep.
    rule all:
        default_target: True
        localrule: True
        input:
            sweep.markers,
            sweep.absent(),
            RUN.state / "gate-passed",

    include: "rules/resolve.smk"
    include: "rules/derive.smk"
    include: "rules/report.smk"

    onstart:
        sweep.start()

    onsuccess:
        sweep.succeed()

    onerror:
        sweep.fail()

else:
    # Snakemake reads this file again on the compute node, where no recipe is opened.
    sweep = Jobs()
    end_with_parent()


include: "rules/serve.smk"
