/* The handles of Open MPI's interface and of the standard one, which are all pointers. */
#pragma once

typedef struct abi_comm *MPI_Comm;
typedef struct abi_datatype *MPI_Datatype;
typedef struct abi_errhandler *MPI_Errhandler;
typedef struct abi_file *MPI_File;
typedef struct abi_group *MPI_Group;
typedef struct abi_info *MPI_Info;
typedef struct abi_message *MPI_Message;
typedef struct abi_op *MPI_Op;
typedef struct abi_request *MPI_Request;
typedef struct abi_session *MPI_Session;
typedef struct abi_window *MPI_Win;
