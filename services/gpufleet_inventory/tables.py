"""The database's tables. A change here needs a migration."""

from sqlmodel import BigInteger, Field, SQLModel


class InstanceRow(SQLModel, table=True):
    __tablename__ = "instance"

    id: str = Field(primary_key=True)
    name: str = Field(unique=True, index=True)
    revision: int = Field(sa_type=BigInteger)
    # The whole `Instance` as binary protobuf, so a new fact needs no column and an unknown one is kept.
    data: bytes


class Record(SQLModel, table=True):
    """Any other resource with a name, such as a fleet or a token."""

    # The message's full name.
    type: str = Field(primary_key=True)
    name: str = Field(primary_key=True)
    data: bytes


class Counter(SQLModel, table=True):
    name: str = Field(primary_key=True)
    value: int = Field(sa_type=BigInteger)


class Receipt(SQLModel, table=True):
    """A write that was done, so that its retry gets the same reply."""

    request_id: str = Field(primary_key=True)
    request_type: str
    request: bytes
    reply: bytes
    unix_time: int = Field(sa_type=BigInteger, index=True)


class EventRow(SQLModel, table=True):
    __tablename__ = "event"

    sequence: int = Field(primary_key=True, sa_type=BigInteger, sa_column_kwargs={"autoincrement": False})
    id: str = Field(index=True)
    # No foreign key, as history outlives its host.
    instance_id: str = Field(index=True)
    instance: str = Field(index=True)
    unix_ns: int = Field(sa_type=BigInteger, index=True)
    # The whole `Event` as binary protobuf.
    data: bytes


class Baseline(SQLModel, table=True):
    """An `Instance` with its last known facts filled in, for as long as its host leaves some untold."""

    instance_id: str = Field(primary_key=True)
    data: bytes
