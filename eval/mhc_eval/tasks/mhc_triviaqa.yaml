group: mhc_triviaqa
task: [triviaqa]
num_fewshot: 5
process_results: !function mhc_eval.benchmarks.triviaqa.score
generation_kwargs:
  until: ["\n"]  # The stock task stops at any "." or ",", also within St. Louis or 1,000.
  do_sample: false
  temperature: 0.0
aggregate_metric_list:
  - metric: exact_match
    weight_by_size: true
    filter_list: remove_whitespace
metadata:
  version: 2
