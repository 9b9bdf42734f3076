# Workers as pods of their own, with no Ray.
resources: [../base, workers.yaml]
