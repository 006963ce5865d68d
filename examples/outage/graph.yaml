name: outage
planner: &model ${MODEL:-stand_in.py:model}
specialists:
  analyst:
    model: *model
    description: Reads one record (latency, deploys or logs) and says what stands out.
    tools: [records.py:read_record]
  detective:
    model: *model
    description: Names the cause, from what the analysts found.
budget:
  max_cost_usd: 0.50
  max_tool_calls: 20
  max_duration_seconds: 120
prices:
  stand-in: {input_mtok: 3, output_mtok: 15}
