group: mhc_bbh
task: [bbh]
num_fewshot: 3
generation_kwargs:
  until: ["</s>", "\nQ:", "\n\n"]  # The stock task stops at any "Q".
  max_gen_toks: 1024
  do_sample: false
  temperature: 0.0
aggregate_metric_list:
  - metric: exact_match
    weight_by_size: true
    filter_list: get-answer
metadata:
  version: 1
