from hypothesis import strategies as st

any_text = st.text(st.characters() | st.sampled_from("\0\ud800%_\\'\"\n🧾"), max_size=30)
header_value = st.text(st.characters(max_codepoint=255, exclude_characters="\r\n"), max_size=60)
any_json = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | any_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(any_text, inner, max_size=3),
    max_leaves=6,
)
