site: mi355x
recipes: recipes/examples/sglang-amd.yaml
