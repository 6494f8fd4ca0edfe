# The reading order. tests/test_site.py fails if a notebook is not here.
website:
  sidebar:
    style: floating
    collapse-level: 2
    contents:
      - section: Start
        contents:
          - index.ipynb
          - guide/01_choosing.ipynb
          - guide/02_limits.ipynb
      - section: Tutorials
        contents:
          - tutorials/01_first_steps.ipynb
          - tutorials/02_your_own_data.ipynb
          - tutorials/03_slides_from_several_hospitals.ipynb
      - section: Theory
        contents:
          - stable/01_potential_outcomes.ipynb
          - stable/00_effects.ipynb
          - stable/02_hoeffding.ipynb
          - stable/04_identifiability.ipynb
          - deep/11_identifiability.ipynb
      - section: Methods
        contents:
          - stable/11_default.ipynb
          - section: Steps of the default
            contents:
              - stable/05_features.ipynb
              - stable/05a_projection.ipynb
              - stable/06_crossfit.ipynb
              - stable/07_contest.ipynb
              - stable/08_witnesses.ipynb
              - stable/09_offsets.ipynb
              - stable/10a_search.ipynb
              - stable/10b_scanning.ipynb
              - stable/10c_novelty.ipynb
              - stable/10d_screening.ipynb
              - stable/10e_learning.ipynb
              - stable/12_audit.ipynb
              - stable/10_evidence.ipynb
          - stable/03_paper.ipynb
          - section: Baselines
            contents:
              - baselines/index.ipynb
              - baselines/01_mifv.ipynb
              - baselines/01a_sparse_fisher.ipynb
              - baselines/02_miles.ipynb
              - baselines/03_misvm.ipynb
              - baselines/04_migraph.ipynb
              - baselines/05_density_ratio.ipynb
              - baselines/06_miles_plus.ipynb
              - baselines/07_mics.ipynb
              - baselines/08_miki.ipynb
          - section: Deep models
            contents:
              - deep/index.ipynb
              - deep/09_causalmil.ipynb
              - deep/06_max_pooling.ipynb
              - deep/07_attention.ipynb
              - deep/08_kernel_attention.ipynb
              - deep/10_mivae.ipynb
              - deep/12_supervised.ipynb
          - section: Parts of the deep models
            contents:
              - deep/00_networks.ipynb
              - deep/01_published_networks.ipynb
              - deep/02_augmentation.ipynb
              - deep/03_batches.ipynb
              - deep/04_training.ipynb
              - deep/05_estimator.ipynb
      - section: Results
        contents:
          - experiments/99_reproduce.ipynb
          - experiments/08_results.ipynb
          - experiments/09_robustness.ipynb
          - experiments/14_image_results.ipynb
          - guide/03_speed.ipynb
          - section: How the studies run
            contents:
              - experiments/index.ipynb
              - experiments/00_demo.ipynb
              - experiments/01_runner.ipynb
              - experiments/02_ceiling.ipynb
              - experiments/03_methods.ipynb
              - experiments/04_sources.ipynb
              - experiments/05_studies.ipynb
              - experiments/06_published.ipynb
              - experiments/07_tables.ipynb
              - experiments/10_ablation.ipynb
              - experiments/11_image_studies.ipynb
              - experiments/12_image_tables.ipynb
              - experiments/13_pictures.ipynb
              - experiments/15_exhibits.ipynb
              - experiments/16_forecast.ipynb
      - section: Reference
        contents:
          - api.ipynb
          - cli/index.ipynb
          - data/files/index.ipynb
          - core/05_saving.ipynb
          - core/07_parallel.ipynb
          - section: Data
            contents:
              - data/index.ipynb
              - data/00_bags.ipynb
              - data/00a_stacking.ipynb
              - data/01_shifts.ipynb
              - data/02_folder.ipynb
              - data/03_classic.ipynb
              - data/04_images.ipynb
              - data/05_toy.ipynb
              - data/06_newsgroups.ipynb
              - data/07_slides.ipynb
              - data/07a_slide_files.ipynb
              - data/08_image_bags.ipynb
              - data/09_colon.ipynb
          - section: Evaluation
            contents:
              - evaluation/index.ipynb
              - evaluation/00_metrics.ipynb
              - evaluation/01_fitting.ipynb
              - evaluation/02_protocols.ipynb
              - evaluation/03_statistics.ipynb
              - evaluation/04_plots.ipynb
              - evaluation/05_diagnosis.ipynb
              - evaluation/06_report.ipynb
              - evaluation/07_heatmaps.ipynb
              - evaluation/08_findings.ipynb
              - evaluation/09_template.ipynb
          - section: Inside the estimators
            contents:
              - core/00_validation.ipynb
              - core/00a_streaming.ipynb
              - core/00b_leaks.ipynb
              - core/01_estimator.ipynb
              - core/01a_causeless.ipynb
              - core/01b_several_classes.ipynb
              - core/02_segments.ipynb
              - core/03_kernels.ipynb
              - core/04_scaling.ipynb
              - core/04a_survey.ipynb
              - core/04b_points.ipynb
              - core/06_values.ipynb
              - core/07_wrappers.ipynb
              - core/08_transformer.ipynb
          - section: Inside the readers
            contents:
              - data/files/00_writing.ipynb
              - data/files/01_request.ipynb
              - data/files/02_source.ipynb
              - data/files/03_cells.ipynb
              - data/files/04_rows.ipynb
              - data/files/05_headers.ipynb
              - data/files/06_tables.ipynb
              - data/files/07_delimited.ipynb
              - data/files/08_frames.ipynb
              - data/files/09_roles.ipynb
              - data/files/10_headerless.ipynb
              - data/files/11_sheets.ipynb
              - data/files/12_arff.ipynb
              - data/files/13_svmlight.ipynb
              - data/files/14_matfile.ipynb
              - data/files/15_matlab.ipynb
              - data/files/16_folders.ipynb
              - data/files/17_packed.ipynb
              - data/files/18_reading.ipynb
              - data/files/19_exporting.ipynb
          - section: Inside the commands
            contents:
              - cli/00_console.ipynb
              - cli/01_reading.ipynb
              - cli/02_methods.ipynb
              - cli/03_describing.ipynb
              - cli/04_fitting.ipynb
              - cli/05_comparing.ipynb
              - cli/06_explaining.ipynb
              - cli/07_studies.ipynb
          - guide/04_contributing.ipynb
          - guide/05_site.ipynb
