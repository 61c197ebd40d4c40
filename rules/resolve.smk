rule resolve:
    """Freeze the plan, and the exact order of each job that is still to run."""
    localrule: True
    output:
        sweep.agenda.outputs(),
    params:
        settings=lambda wildcards: sweep.settings.model_dump_json(include={"recipes", "site", "run", "purpose", "max_attempts"}),
    log:
        RUN.state / "logs/resolve.log",
    shell:
        script("resolve") + " {params.settings:q} {output:q} 2>{log:q}"
