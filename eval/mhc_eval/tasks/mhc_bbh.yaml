group: mhc_bbh
task: [bbh]
num_fewshot: 3
generation_kwargs:
  until: ["</s>", "\nQ:", "\n\n"]  # The stock task stops at any "Q".
  max_gen_toks: 1024
  do_sample: false
  temperature: 0.0
filter_list:
  - name: get-answer
    filter:
      - function: regex  # The stock task drops the line's last character, whatever it is.
        regex_pattern: '(?m)[Tt]he answer is +(.+?)[ \t]*\.?[ \t\r]*$'
      - function: take_first
aggregate_metric_list:
  - metric: exact_match
    weight_by_size: true
    filter_list: get-answer
metadata:
  version: 2
