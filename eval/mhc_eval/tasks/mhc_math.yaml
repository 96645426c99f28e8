group: mhc_math
task:
  - minerva_math_algebra
  - minerva_math_counting_and_prob
  - minerva_math_geometry
  - minerva_math_intermediate_algebra
  - minerva_math_num_theory
  - minerva_math_prealgebra
  - minerva_math_precalc
num_fewshot: 4
aggregate_metric_list:
  - metric: math_verify  # The score. The next compares only the start of an answer such as -3,8.
    weight_by_size: true
  - metric: exact_match
    weight_by_size: true
metadata:
  version: 2
