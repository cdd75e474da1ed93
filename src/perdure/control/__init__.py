"""Operations that span the database and Temporal. The client and the activities call them."""
