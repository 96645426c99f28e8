group: mhc_triviaqa
task: [triviaqa]
num_fewshot: 5
aggregate_metric_list:
  - metric: exact_match
    weight_by_size: true
    filter_list: remove_whitespace
metadata:
  version: 1
