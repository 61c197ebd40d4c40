# yaml-language-server: $schema=../schemas/site.schema.json
# This machine, without a scheduler.
container: docker
