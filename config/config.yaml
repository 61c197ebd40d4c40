# yaml-language-server: $schema=schemas/config.schema.json
# A profile's settings.yaml overrides these, and `--config key=value` overrides both.
recipes: recipes/cpu/smollm2.yaml
site: local
run: main
