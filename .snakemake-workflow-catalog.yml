usage:
  mandatory-flags:
    desc: None. Add `--profile NAME` to run on a Slurm cluster.
  software-stack-deployment:
    conda: false
    apptainer: false
    apptainer+conda: false
  report: false
