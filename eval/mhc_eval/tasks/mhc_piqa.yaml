group: mhc_piqa
task: [piqa]
num_fewshot: 0
aggregate_metric_list:
  - metric: acc_norm
    weight_by_size: true
metadata:
  version: 1
