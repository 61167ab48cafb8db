-- Deletes the topic's stream if Forebay made it. KEYS[2] marks such a stream.

return is_ours(KEYS[2]) and redis.call('UNLINK', KEYS[1], KEYS[2]) or 0
