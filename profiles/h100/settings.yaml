site: h100
recipes: recipes/pilot/dsv41flash-h100.yaml
