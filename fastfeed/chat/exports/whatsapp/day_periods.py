"""The words beside the time on a 12-hour clock, as Unicode's CLDR has them, without their dots and spaces."""

import unicodedata

AM = (
    "am vorm morgens damanhã damadrugada delamañana delamadrugada dimattina matin dumatin dumat ’sochtends "
    "ap aamulla aamup fm påmorg påförm morg form ommorgenen omformiddagen rano przedpołudniem dop de reggel dimineața "
    "öö sabah öğledenönce утра дп ранку πμ πρωί ص صباحًا فجرًا قظ صبح بامداد בוקר לפנה״צ "
    "पूर्वाह्न पू सुबह सकाळ पहाट সকাল ভোর காலை முற்பகல் 上午 凌晨 清晨 早上 午前 朝 오전 새벽 아침 "
    "ก่อนเที่ยง ในตอนเช้า เช้า sa sáng pagi pg"
)
NOON = "mittags meiodia delmediodía midi ظهرًا ظهر צהריים दोपहर दुपार দুপুর 中午 昼 정오 เที่ยง trưa siang tengahhari"
PM = (
    "pm nachm datarde delatarde dipomeriggio après-midi del’après-midi ’smiddags ip iltap em påefterm etterm "
    "omeftermiddagen popołudniu odp du după-amiaza ös öğledensonra дня пп μμ μεσημ απόγ م بعدالظهر بظ عصر אחה״צ "
    "अपराह्न अ বিকাল பிற்பகல் 下午 午後 오후 หลังเที่ยง ในตอนบ่าย บ่าย ch chiều sore petang ptg"
)
EVENING = (
    "abends disera soir dusoir ’savonds illalla påkvällen kveld omaftenen wieczorem več este seara akşam akşamüstü "
    "вечера вечора مساءً فيالمساء ערב शाम संध्याकाळ সন্ধ্যা மாலை 傍晚 晚上 夕方 저녁 ในตอนเย็น เย็น ค่ำ tối"
)
NIGHT = (
    "nachts danoite delanoche dinotte nuit ’snachts yöllä pånatten natt omnatten wnocy éjjel noaptea gece ночи ночі "
    "βράδυ ليلاً ليلًا شب לילה रात रात्र রাত্রি இரவு 午夜 夜 夜中 밤 กลางคืน đêm malam"
)
# The hour in the middle of each period. Night spans midnight, so its 11 is 23:00 and its 2 is 02:00.
MIDDLES = {
    word: middle
    for words, middle in ((AM, 5.5), (NOON, 13.5), (PM, 17.5), (EVENING, 20.5), (NIGHT, 0.5))
    for word in words.split()
}
FILLERS = {"at", "um", "uhr", "à", "às", "h", "klo", "kl", "г", "р", "ч", "น", "เวลา"}  # "at", "o'clock" and "year"


def period_in(words: str) -> str:
    """As the lists above spell it. Empty if the words say nothing of the time of day."""
    plain = unicodedata.normalize("NFC", words).lower().replace(".", " ").replace("'", "’")
    return "".join(word for word in plain.split() if word not in FILLERS)


def hour_of_day(hour: int, period: str) -> int | None:
    """None if it depends on a period that is not known."""
    if not period or hour > 12:
        return hour
    if period not in MIDDLES:
        return None
    hours_after_middle = (hour % 12 - MIDDLES[period]) % 24
    return hour % 12 + (12 if 6 < hours_after_middle < 18 else 0)
