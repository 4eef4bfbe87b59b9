site_name: jlogit
theme: readthedocs
markdown_extensions: [tables]
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_toc_entry: false
            docstring_options: {warn_missing_types: false}
nav:
  - Choosing a method: index.md
  - Regression: [regression.md, formulas.md, multilevel.md, likelihoods.md, selection.md, inference.md, derivatives.md]
  - Sequences: [crf.md, segments.md, tag-schemes.md, tagger.md]
  - Bayesian and online: [bayes.md, numpyro.md, online.md, bounds.md, bandits.md]
  - Exponential families: [expfam.md, hmm.md, kernels.md, experiments.md, theorems.md]
  - Around the core: [estimators.md, saving.md, plots.md, data.md]
  - Scale: [scaling.md, accelerators.md, benchmarks.md]
  - Moving to jlogit: [from-scikit-learn.md, from-r.md, from-statsmodels.md, from-pytorch-crf.md, from-crfsuite.md, from-numpyro.md]
  - Reference:
      - numerics.md
      - limits.md
      - architecture.md
      - api/jlogit.md
      - api/links.md
      - api/likelihoods.md
      - api/metrics.md
      - api/crf.md
      - api/tagger.md
      - api/bayes.md
      - api/numpyro.md
      - api/online.md
      - api/expfam.md
      - api/formula.md
      - api/sklearn.md
      - api/plot.md
      - api/sharding.md
      - api/datasets.md
