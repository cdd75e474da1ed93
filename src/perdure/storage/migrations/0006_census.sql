-- For the count of effects whose outcome is not known.
CREATE INDEX perdure_effects_sent ON perdure_effects (id) WHERE state = 'sent';
