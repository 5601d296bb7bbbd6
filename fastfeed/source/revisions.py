"""Where today's reading of data differs from a release's.

A released run resumes under the rules that it began with, and so does a feed state of chats.
Any other released feed state is told what changed.
"""

from enum import Enum

FIRST_RULES = 1  # those of release c21d359
SECOND_RULES = 2  # those of release 67afed9, which differ from today's for chats only
CURRENT_RULES = 3


class Revision(Enum):
    """Each says what later rules do, which earlier ones did not."""

    PADDING = "padding is now stripped from lists, under by_length, and where only `tokenizer` or `eos_id` names it"
    PACKED_ROWS = "rows that were packed elsewhere are now split into their documents"
    WHOLE_TEXT = "a prompt and its completion, and the parts of a long text, now get the tokens of the whole text"
    SPECIAL_TOKENS = "a beginning- or end-of-text token that the text already has is no longer added again"
    BARE_QUOTES = "quotation marks in a tab-separated file that does not quote are now text"
    LINKS = "a file that a folder reaches twice, through a link, is now read once"
    CHATS = "chats now have checked masks, and a feed that was pickled cannot read them again the older way"
