group: mhc_mmlu
task: [mmlu]
num_fewshot: 5
aggregate_metric_list:
  - metric: acc
    weight_by_size: true
metadata:
  version: 1
