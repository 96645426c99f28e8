group: mhc_hellaswag
task: [hellaswag]
num_fewshot: 10
aggregate_metric_list:
  - metric: acc_norm
    weight_by_size: true
metadata:
  version: 1
