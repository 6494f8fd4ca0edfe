# The reading order. tests/test_site.py fails if a notebook is not here.
# tools/ goes by the names of the top sections, for the search and for unfolding imports.
website:
  sidebar:
    style: floating
    collapse-level: 2
    contents:
      - section: Start
        contents:
          - index.ipynb
          - guide/00_installation.ipynb
      - section: Tutorials
        contents:
          - tutorials/01_first_steps.ipynb
          - tutorials/02_your_own_data.ipynb
          - tutorials/03_slides_from_several_hospitals.ipynb
          - tutorials/04_images.ipynb
          - tutorials/05_cells.ipynb
          - tutorials/06_text.ipynb
          - tutorials/08_survival.ipynb
      - section: Guide
        contents:
          - guide/05_evidence.ipynb
          - tutorials/07_auditing.ipynb
          - guide/01_choosing.ipynb
          - data/files/index.ipynb
          - images/index.ipynb
          - guide/02_limits.ipynb
          - guide/06_glossary.ipynb
      - section: Theory
        contents:
          - stable/00_effects.ipynb
          - stable/02_hoeffding.ipynb
          - stable/04_identifiability.ipynb
          - stable/26_algorithm.ipynb
          - stable/03_paper.ipynb
          - deep/11_identifiability.ipynb
      - section: Results
        contents:
          - experiments/21_cohort_results.ipynb
          - experiments/09_robustness.ipynb
          - experiments/08_results.ipynb
          - experiments/14_image_results.ipynb
          - guide/03_speed.ipynb
          - experiments/99_reproduce.ipynb
      - section: Reference
        contents:
          - api.ipynb
          - cli/index.ipynb
          - stable/29_default.ipynb
          - stable/30_outcomes.ipynb
          - section: Baselines
            contents:
              - baselines/index.ipynb
              - baselines/10_simple.ipynb
              - baselines/11_site_aware.ipynb
              - baselines/01_mifv.ipynb
              - baselines/03_miles.ipynb
              - baselines/04_svms.ipynb
              - baselines/08_weighted.ipynb
          - section: Deep models
            contents:
              - deep/index.ipynb
              - deep/09_causalmil.ipynb
              - deep/02_sites.ipynb
              - deep/06_pooling.ipynb
          - evaluation/index.ipynb
          - data/index.ipynb
          - data/03_folder.ipynb
          - core/11_saving.ipynb
          - core/13_parallel.ipynb
      - section: Source
        contents:
          - guide/04_contributing.ipynb
          - section: Steps of the default
            contents:
              - stable/06_scorers.ipynb
              - stable/07_likelihood.ipynb
              - stable/08_sample.ipynb
              - stable/09_sites.ipynb
              - stable/10_amounts.ipynb
              - stable/11_witness.ipynb
              - stable/12_model.ipynb
              - stable/05_settings.ipynb
          - section: The deep models
            contents:
              - deep/00_networks.ipynb
              - deep/04_training.ipynb
              - deep/05_estimator.ipynb
          - section: The studies
            contents:
              - experiments/index.ipynb
              - experiments/01_runner.ipynb
              - experiments/19_cohort_studies.ipynb
              - experiments/05_studies.ipynb
              - experiments/11_image_studies.ipynb
          - section: Data and images
            contents:
              - data/00_bags.ipynb
              - data/02_shifts.ipynb
              - data/04_benchmarks.ipynb
              - data/08_slides.ipynb
              - data/13_cohorts.ipynb
              - images/01_reading.ipynb
              - images/03_tiling.ipynb
              - images/04_encoders.ipynb
              - images/06_embedding.ipynb
          - section: Evaluation and audits
            contents:
              - evaluation/00_metrics.ipynb
              - evaluation/02_protocols.ipynb
              - evaluation/03_statistics.ipynb
              - evaluation/13_out_of_fold.ipynb
              - evaluation/11_intervals.ipynb
              - evaluation/27_external.ipynb
              - evaluation/26_calibration.ipynb
              - evaluation/06_report.ipynb
              - evaluation/08_findings.ipynb
              - evaluation/16_pictures.ipynb
              - evaluation/25_audit.ipynb
              - evaluation/21_concepts.ipynb
              - evaluation/23_interventions.ipynb
          - section: The estimators' core
            contents:
              - core/00_validation.ipynb
              - core/01_streaming.ipynb
              - core/18_study.ipynb
              - core/19_cautions.ipynb
              - core/16_ranges.ipynb
              - core/03_estimator.ipynb
              - core/04_outcomes.ipynb
              - core/05_several_classes.ipynb
              - core/06_covariates.ipynb
              - core/07_kernels.ipynb
              - core/10_points.ipynb
              - core/15_pipelines.ipynb
              - loading.ipynb
              - reading.ipynb
              - converting.ipynb
          - section: The readers
            contents:
              - data/files/00_writing.ipynb
              - data/files/01_request.ipynb
              - data/files/04_rows.ipynb
              - data/files/06_tables.ipynb
              - data/files/07_classic_formats.ipynb
              - data/files/09_roles.ipynb
              - data/files/10_outcomes.ipynb
              - data/files/11_sheets.ipynb
              - data/files/12_patients.ipynb
              - data/files/18_reading.ipynb
              - data/files/19_exporting.ipynb
              - data/files/20_single_cells.ipynb
              - data/files/21_cytometry.ipynb
              - data/files/22_sentences.ipynb
              - data/files/23_recipes.ipynb
          - section: The commands
            contents:
              - cli/00_console.ipynb
              - cli/01_reading.ipynb
              - cli/02_commands.ipynb
