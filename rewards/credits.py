"""The pattern of a credit line, such as "Composed by: Ann" or "混音 : 小明". It is matched in any case."""

_ROLE = (
    r"(?:[作填] ?[词詞]|[作编編谱譜] ?曲|[词詞曲]|[演主]唱|原唱|翻唱|演奏|歌手|歌名|[专專][辑輯]|[制製]作"
    r"|[监監][制製]|出品|[发發]行|企[划劃]"
    r"|[统統][筹籌]|[混录錄]音|[缩縮]混|母[带帶]|[后後]期|[和人][声聲]|配唱|[编編][写寫辑輯]|翻[译譯]|吉他|[贝貝]斯|鼓|[钢鋼]琴|[键鍵][盘盤]"
    r"|[大中小]提琴|和音|策[划劃]|[总總][监監]|violin|cello|isrc"
    r"|弦[乐樂]|[变變][调調][夹夾]|(?:lyricist|composer|arranger|(?:song)?writer|producer|engineer|artist|singer|guitar"
    r"|(?:backing )?vocal|keyboard|drum|string)s?|lyrics|words|music|written|composed|arranged|arrangement|produced"
    r"|performed|sung|translated|translation|(?:mix|master|record)(?:ed|ing)|mix|bass|piano|title|album|tuning|tempo"
    r"|key|capo|[os]p)"
)
# What may stand around a role, as in "Executive producer:", "Words and music by:" or "混音工程师 Mixing Engineer:".
_BEFORE_A_ROLE = r"(?:executive |lead |co-|音[乐樂]|[总總电電木])"
_AFTER_A_ROLE = r"(?:[ /&,、]|and|by|at|studio|\(s\)|工程|[师師人室棚手]|助理|公司|[处處]理)"
_NOT_A_NAME = r"(?-i: [a-z]+ [a-z]+ [a-z])"  # as in "Music: my only friend"
CREDIT = (
    rf"{_BEFORE_A_ROLE}?{_ROLE}(?:{_ROLE}|{_AFTER_A_ROLE}){{0,12}}+(?:[:：](?!{_NOT_A_NAME})|(?-i:(?<= by )[A-Z])).*"
)
