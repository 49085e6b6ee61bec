from benchmarks.data import measure


def test_each_workload_has_a_rival_in_both_languages():
    rows = measure(quick=True)
    ours, rivals = rows[::2], rows[1::2]
    assert [(row["language"], row["workload"]) for row in ours] == [
        (row["language"], row["workload"]) for row in rivals
    ]
    assert {row["language"] for row in ours} == {"english", "chinese"} and len(ours) == 6
    assert {row["system"] for row in rivals} == {"tokenizers", "transformers"}
