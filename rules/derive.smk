rule measure:
    input:
        plan=ancient(sweep.agenda.resolved),
        served=sweep.served,
    output:
        RUN.folder / "{point}/point.json",
    log:
        RUN.state / "logs/{point}/measure.log",
    """Turn one point's evidence into metrics and a validity verdict."""
    localrule: True
    params:
        run=RUN.folder,
        version=sweep.version,
    shell:
        script("measure") + " {params.run:q} {wildcards.point:q} 2>{log:q}"


use rule measure as evaluate with:
    output:
        RUN.folder / "{point}/eval.json",


rule power:
    input:
        point=RUN.folder / "{point}/point.json",
    output:
        RUN.folder / "{point}/power.json",
    log:
        RUN.state / "logs/{point}/power.log",
    """Integrate the GPUs' power over one point's window."""
    localrule: True
    params:
        run=RUN.folder,
    shell:
        script("power") + " {params.run:q} {wildcards.point:q} 2>{log:q}"


rule search:
    """Retrace an SLO search or a tuning over its evidence, and write what it found."""
    localrule: True
    input:
        plan=sweep.agenda.current,
        served=sweep.searched,
    output:
        RUN.folder / "{search}/search.json",
    params:
        run=RUN.folder,
    log:
        RUN.state / "logs/{search}/search.log",
    shell:
        script("search") + " {params.run:q} {wildcards.search:q} 2>{log:q}"
