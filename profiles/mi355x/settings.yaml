site: mi355x
recipes: recipes/sglang-mi355x.yaml
