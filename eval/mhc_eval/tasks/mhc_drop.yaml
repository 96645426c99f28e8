group: mhc_drop
task: [drop]
num_fewshot: 3
doc_to_text: "Passage: {{passage}}\nQuestion: {{question}}\nAnswer:"
doc_to_target: !function mhc_eval.benchmarks.drop.answer_text
target_delimiter: " "
process_results: !function mhc_eval.benchmarks.drop.score
generation_kwargs:
  until: ["\n"]  # The stock task stops at any ".", also within 2.5 or St. Louis.
  max_gen_toks: 128
  do_sample: false
  temperature: 0.0
aggregate_metric_list:
  - metric: f1
    weight_by_size: true
  - metric: em
    weight_by_size: true
metadata:
  version: 1
