"""Lines with `messages`: which tokens they give, and which of those are labelled."""

import pytest
import transformers

import runner
from tests.domains.language.harness import CHAT_TEMPLATE, PARTS, config, texts, write_lines
from tests.support.runs import assert_same_bits, cli

TWO_TURNS = ["user", "hi", "assistant", "hi", "user", "and?", "assistant", " café "]
EACH = "{% for m in messages %}"
PROMPT = "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}]}


def chat(*roles_and_contents, **more):
    pairs = zip(roles_and_contents[::2], roles_and_contents[1::2], strict=True)
    return {"messages": [{"role": role, "content": content} for role, content in pairs]} | more


def shown(hub, tmp_path, *records, **options):
    return texts(hub["llama"], write_lines(tmp_path / "chat.jsonl", records), **options)[1]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (None, "u:hi<stop>\na:⟦hi<stop>⟧\nu:and?<stop>\na:⟦ café <stop>⟧\n"),
        (
            EACH + "{{ m.role[0] }}:{{ m.content | trim }} <end>" + PROMPT,
            "u:hi <end>a:⟦hi <end>⟧u:and? <end>a:⟦café <end>⟧",
        ),
        # Like Qwen3's, it writes more in the last answer than in earlier ones.
        (
            EACH
            + "{{ m.role[0] }}:{{ '[]' if loop.last and m.role[0] == 'a' }}{{ m.content }}<stop>"
            + PROMPT,
            "u:hi<stop>a:⟦hi<stop>⟧u:and?<stop>a:⟦[] café <stop>⟧",
        ),
        # Like Mistral's, it rewrites an earlier question once another follows.
        (
            EACH + "{{ '!' if loop.revindex < 3 and m.role == 'user' }}{{ m.content }}<stop>{% endfor %}",
            "hi<stop>⟦hi<stop>⟧!and?<stop>⟦ café <stop>⟧",
        ),
        # The end token comes only after the whole conversation.
        (
            EACH + "{{ m.role[0] }}:{{ m.content }}" + PROMPT.replace("a:", "a:{% else %}<end>"),
            "u:hia:⟦hi⟧u:and?a:⟦ café <end>⟧",
        ),
    ],
    ids=["own", "trims", "thinks", "rewrites", "ends once"],
)
def test_each_answer_is_labelled_with_its_end_token(hub, tmp_path, template, expected):
    assert shown(hub, tmp_path, chat(*TWO_TURNS), chat_template=template) == [expected]


def test_the_usual_variants_of_a_message_are_read(hub, tmp_path):
    parts = [{"type": "text", "text": "h", "path": None}, {"type": "text", "text": "i"}]
    unweighted = chat(*TWO_TURNS, prompt="Other keys", text="are not read.")
    unweighted["messages"][1] |= {"weight": 0, "tool_calls": None}
    assert shown(
        hub, tmp_path, chat("system", "s", "user", parts, "assistant", parts, "user", "?"), unweighted
    ) == [
        "s:s<stop>\nu:hi<stop>\na:⟦hi<stop>⟧\nu:?<stop>\n",
        "u:hi<stop>\na:hi<stop>\nu:and?<stop>\na:⟦ café <stop>⟧\n",
    ]


def test_a_call_of_a_tool_is_labelled_and_its_result_is_not(hub, tmp_path):
    call = "{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}"
    template = "{{ tools[0].name }}" + CHAT_TEMPLATE.replace("{{ m.content }}", call)
    record = chat("user", "?", "assistant", None, "tool", "7", "assistant", "7", tools=[{"name": "T"}])
    record["messages"][1]["tool_calls"] = [{"function": {"name": "add"}}]
    expected = "Tu:?<stop>\na:⟦add<stop>⟧\nt:7<stop>\na:⟦7<stop>⟧\n"
    assert shown(hub, tmp_path, record, chat_template=template) == [expected]


def test_a_template_that_numbers_its_calls_labels_each_call_alone(hub, tmp_path):
    call = "{% if m.tool_calls %}{% set n.calls = n.calls + 1 %}{{ n.calls }}"
    call += "{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}{{ m.content }}"
    template = "{% set n = namespace(calls=0) %}" + CHAT_TEMPLATE.replace("{{ m.content }}", call)
    question, result = chat("user", "?", "tool", "7")["messages"]
    turn = 'u:?<stop>\na:⟦{}{{"a": 1}}<stop>⟧\nt:7<stop>\n'
    record = {"messages": [question, CALL, result] * 2}
    assert shown(hub, tmp_path, record, chat_template=template) == [turn.format(1) + turn.format(2)]


def test_each_role_gets_its_content_in_the_form_that_the_template_reads(hub, tmp_path):
    forms = "{% if m.role == 'user' %}" + PARTS + "{% elif m.role == 'system' %}{{ m.content }}"
    template = CHAT_TEMPLATE.replace("{{ m.content }}", forms + "{% else %}{{ m.content + '.' }}{% endif %}")
    record = chat("system", "S", "user", "U", "assistant", "A")
    assert shown(hub, tmp_path, record, chat_template=template) == ["s:S<stop>\nu:U<stop>\na:⟦A.<stop>⟧\n"]


def test_a_conversation_is_whole_unless_a_limit_is_given(hub, tmp_path):
    records = chat("user", "?", "assistant", "ab" * 300), chat("user", "ab" * 9, "assistant", "!")
    path = write_lines(tmp_path / "chat.jsonl", records)
    assert texts(hub["llama"], path)[0].sizes().tolist() == [609, 27]
    source, samples = texts(hub["llama"], path, max_length=10)
    assert samples == ["u:?<stop>\na:⟦aba⟧"]
    shortened, left_out = source.doubts([0])
    assert "1 of 1 samples are shortened" in shortened and left_out.endswith("chat.jsonl, line 2.")
    with pytest.raises(runner.InputError, match=r"line 1 gives a sample of 609 tokens.*data\.max_length=32"):
        runner.run(config(tmp_path / "run", hub["llama"], path, "data.max_length=null"))


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        (chat("user", "?"), {}, "line 2: it has no answer"),
        (chat("human", "?", "gpt", "!"), {}, "line 2: a message needs a `role` out of"),
        (chat("user", 7, "assistant", "!"), {}, "line 2: a message's `content` must be"),
        (chat("user", [{"type": "audio"}], "assistant", "!"), {}, "line 2: a part of a message must be"),
        (chat("user", [{"type": "image", "path": "a.png"}], "assistant", "!"), {}, "line 2: it has an image"),
        (chat(*TWO_TURNS, images=["a.png"]), {}, "line 2: no message shows the image a.png"),
        ({"conversations": []}, {}, "line 2: it needs the list `messages`"),
        (chat(*TWO_TURNS), {"chat_template": "{{ raise_exception('No.') }}"}, "line 1: the chat .* No."),
        (chat(*TWO_TURNS), {"chat_template": "{{ messages[0].content }}"}, "leaves out an answer"),
        (
            chat(*TWO_TURNS, tools=[{"name": "add"}]),
            {},
            "line 2: the chat template leaves out the line's `tools`",
        ),
        ({"messages": [chat("user", "?")["messages"][0], CALL]}, {}, "leaves out an answer's `tool_calls`"),
        (chat(*TWO_TURNS), {"chat_template": "no.jinja"}, "chat_template=no.jinja: cannot be read"),
    ],
)
def test_a_bad_conversation_is_named(hub, tmp_path, record, options, message):
    with pytest.raises(runner.InputError, match=message):
        shown(hub, tmp_path, chat(*TWO_TURNS), record, **options)


@pytest.mark.slow
def test_a_run_keeps_its_template_and_exports_it(hub, tmp_path):
    template = CHAT_TEMPLATE.replace(":", "${{ 1 }}")
    (file := tmp_path / "own.jinja").write_text(template, "utf-8-sig")
    path = write_lines(tmp_path / "chat.jsonl", [chat("user", "hi", "assistant", "\x1b[2J")] * 5)
    keys = ["experiment=language", f"model.name={hub['llama']}", f"data.train={path}"]
    told = cli("inspect", *keys, "data.chat_template=own.jinja", cwd=tmp_path).stdout
    assert "  u$1hi<stop>\n  a$1⟦\\x1b[2J<stop>⟧\n" in told
    runner.run(config(tmp_path / "whole", hub["llama"], path, f"data.chat_template={file}"))
    stop = "training.stop_at_step=1"
    runner.run(config(tmp_path / "run", hub["llama"], path, f"data.chat_template={file}", stop))
    file.unlink()
    cli("resume", "run", cwd=tmp_path)
    assert_same_bits(tmp_path / "run", tmp_path / "whole")
    cli("export", "run", "format=transformers", "output=out", cwd=tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == template
