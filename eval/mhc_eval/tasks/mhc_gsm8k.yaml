group: mhc_gsm8k
task: [gsm8k]
num_fewshot: 8
aggregate_metric_list:
  - metric: exact_match
    weight_by_size: true
    filter_list: strict-match
metadata:
  version: 1
