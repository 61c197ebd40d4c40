rule measure:
    """Turn one point's evidence into metrics and a validity verdict."""
    localrule: True
    input:
        plan=ancient(sweep.agenda.resolved),
        served=sweep.served,
    output:
        RUN.folder / "{point}/point.json",
    params:
        run=RUN.folder,
        version=sweep.version,
    log:
        RUN.state / "logs/{point}/measure.log",
    shell:
        script("measure") + " {params.run:q} {wildcards.point:q} 2>{log:q}"


use rule measure as evaluate with:
    output:
        RUN.folder / "{point}/eval.json",


rule power:
    """Integrate the GPUs' power over one point's window."""
    localrule: True
    input:
        point=RUN.folder / "{point}/point.json",
    output:
        RUN.folder / "{point}/power.json",
    params:
        run=RUN.folder,
    log:
        RUN.state / "logs/{point}/power.log",
    shell:
        script("power") + " {params.run:q} {wildcards.point:q} 2>{log:q}"
