import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.bench import trace
from baton.bench.trace import read_trace
from baton.cluster.errors import StartError

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\r\n"
AZURE = HEADER + "2024-03-05 13:59:59.7500000,2000,7\r\n2024-03-05 14:00:01.2500000,31,1250\r\n"
MOONCAKE = (
    '{"timestamp": 1000, "input_length": 1000, "output_length": 7, "hash_ids": [46, -3]}\n'
    '{"timestamp": 2500, "input_length": 31, "output_length": 9, "hash_ids": [46]}\n'
)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("trace") / "trace"

    def read(content, **limits):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [(each.at_s, each.input_len, each.output_len, each.block_ids) for each in read_trace(path, **limits)]

    return read


@pytest.mark.parametrize(
    "text",
    [
        AZURE,
        "\ufeff" + AZURE.replace("\r\n", "\r"),
        "sep=;\n" + AZURE.replace(",", ";").replace(".", ",").replace("2000", "2.000").replace("1250", "1\xa0250"),
        "Requests,,\n,,\n" + AZURE.replace("2000", '"2,000"').replace("1250", "1.25E+03") + ",,\n",
        AZURE.replace(",", "\t").replace("ContextTokens", "context tokens ").replace("\t31", "\t31.0"),
        AZURE.replace("2024-03-05", "05.03.2024"),
        AZURE.replace("2024-03-05 13", "3/5/24 1").replace("2024-03-05 14", "3/5/24 2").replace("00000,", " PM,"),
        AZURE.replace(" 13:59:59.7500000", "T13:59:59.75Z").replace("14:00:01.2500000", "09:00:01.25-05:00"),
        'GeneratedTokens,Note,ContextTokens,TIMESTAMP\n7,"a,\nb",2000,30/4/2024 23:59:59\n1250,,31,1/5/2024 0:00:00.5',
    ],
)
def test_an_azure_trace_reads_the_same_however_a_spreadsheet_saved_it(read, text):
    assert read(text) == [(0, 2000, 7, ()), (1.5, 31, 1250, ())]


@pytest.mark.parametrize(
    "text",
    [
        MOONCAKE,
        MOONCAKE.replace("\n", "\r\n\r\n").replace("[46]", '["46"]').replace("1000", "1000.0"),
        'timestamp,input_length,output_length,hash_ids\n"1,000",1000,7,"[46, -3]"\n"2,500",31,9,[46]\n',
    ],
)
def test_a_mooncake_trace_reads_the_same_as_json_lines_and_as_a_table(read, text):
    assert read(text) == [(0, 1000, 7, (0, 1)), (1.5, 31, 9, (0,))]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no requests"),
        (HEADER, "holds no requests"),
        (AZURE.encode("utf-16"), "no header .* in UTF-8"),
        (AZURE.replace(",31", ",n/a"), "line 3: ContextTokens 'n/a' is not a number"),
        (AZURE.replace(",31", ",3.1"), "line 3: ContextTokens '3.1' is not a whole number"),
        (AZURE.replace(",7", ",0"), "line 2: GeneratedTokens '0'"),
        (AZURE.replace(",1250", ""), "line 3: GeneratedTokens is missing"),
        (AZURE.replace("2000", "2,000"), "line 2: 4 cells under 3 headings"),
        (AZURE.replace("Generated", "Context"), "ContextTokens is there twice"),
        (AZURE.replace("14:00", "12:00"), "line 3: .* sort the trace"),
        (HEADER + "59:59.8,1,1", "line 2: .* format the column"),
        (HEADER + "3/5/2024 13:59,1,1", "line 2: .* with seconds"),
        (HEADER + "3/5/2024 23:59:59,1,1\n4/5/2024 0:00:01,1,1", "line 3: .* its day or its month first"),
        (MOONCAKE.replace("2500", "NaN"), "line 2: timestamp nan is not a number"),
        (MOONCAKE.replace("[46]", "[46, 47]"), "line 2: 2 hash_ids of 512 tokens do not make 31"),
        (MOONCAKE.replace("[46]", "[[46]]"), "line 2: hash_ids"),
        (MOONCAKE[:-9], "line 2: not a JSON object"),
        pytest.param('{"a":' * 50_000, "line 1: not a JSON object", id="deep"),
        pytest.param("x" * (1 << 21), "line 1: longer than", id="long"),
    ],
)
def test_a_bad_trace_is_refused_by_line(read, content, message):
    with pytest.raises(StartError, match=message):
        read(content)


def test_a_limit_takes_the_start_of_a_trace_that_is_too_long(read, monkeypatch):
    monkeypatch.setattr(trace, "MAX_REQUESTS", 1)
    assert read(AZURE, count=1) == read(AZURE + "broken", duration_s=1.5) == [(0, 2000, 7, ())]
    with pytest.raises(StartError, match="more than 1 requests; give --num-requests"):
        read(AZURE)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(st.sampled_from([AZURE, MOONCAKE]), st.integers(0, 160), st.text('019-.,;:e"[]{}\n\0 é', max_size=5))
def test_a_damaged_trace_is_read_soundly_or_refused_in_one_line(read, text, at, damage):
    try:
        rows = read(text[:at] + damage + text[at + 1 :])
    except StartError as error:
        assert "\n" not in str(error)
    else:
        assert all(at_s >= 0 and input_len > 0 and output_len > 0 for at_s, input_len, output_len, _ in rows)
