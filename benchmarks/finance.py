"""Puts four model-written questions to the finance example, and checks the ratios in its answers.

python benchmarks/finance.py [MODEL]
"""

import sys
import time

from callboard import Runner
from callboard.examples.finance import root_agent

CASES = {
    "Compare the P/E ratios of Apple and Microsoft.": ("27.64", "26.09"),
    "Which has the lower P/E, Google or Alibaba?": ("24.14", "15"),
    "MSFT vs GOOGL: what are their price-to-earnings ratios?": ("26.09", "24.14"),
    "比较一下苹果和阿里巴巴的市盈率。": ("27.64", "15"),
}

runner = Runner(root_agent, store="memory", model=sys.argv[1] if sys.argv[1:] else "local:")
right = 0
for question, ratios in CASES.items():
    began = time.perf_counter()
    result = runner.run_sync(question)
    is_right = result.status == "done" and all(ratio in result.output for ratio in ratios)
    right += is_right
    seconds = time.perf_counter() - began
    print(f"{'right' if is_right else 'WRONG'}, {result.usage.model_calls} calls, {seconds:.0f} s")
    print(f"  {question}\n  {result.reason or result.output!r}", flush=True)
print(f"Both ratios right in {right} of {len(CASES)}")
