rule summarize:
    """Write a row for every planned point."""
    localrule: True
    input:
        plan=sweep.agenda.current,
        results=sweep.results,
    output:
        RUN.summary_csv,
    params:
        run=RUN.folder,
    log:
        RUN.state / "logs/summarize.log",
    shell:
        script("summarize") + " {params.run:q} 2>{log:q}"


rule compare:
    """Judge the run against its baseline."""
    localrule: True
    input:
        summary=RUN.summary_csv,
        baseline=sweep.baseline_files(),
    output:
        RUN.comparison,
    params:
        run=RUN.folder,
        margins=lambda wildcards: sweep.settings.compare.model_dump_json(),
        baseline=lambda wildcards: str(sweep.baseline or ""),
    log:
        RUN.state / "logs/compare.log",
    shell:
        script("compare") + " {params.run:q} {params.margins:q} {params.baseline:q} 2>{log:q}"


rule report:
    """Write the page, the pull-request comment and the receipt."""
    localrule: True
    input:
        summary=RUN.summary_csv,
        comparison=RUN.comparison,
    output:
        page=RUN.report,
        comment=RUN.summary_md,
        receipt=RUN.receipt,
    params:
        run=RUN.folder,
    log:
        RUN.state / "logs/report.log",
    shell:
        script("report") + " {params.run:q} 2>{log:q}"


rule gate:
    """Set the exit code. It comes last, so that a bad result costs no output."""
    localrule: True
    input:
        receipt=RUN.receipt,
    output:
        touch(RUN.state / "gate-passed"),
    params:
        run=RUN.folder,
        gate=sweep.settings.gate,
    log:
        RUN.state / "logs/gate.log",
    shell:
        script("gate") + " {params.run:q} {params.gate:q} 2>{log:q}"
